//! HTTP with mirrors, credentials, redirects and retries.

use std::{path::PathBuf, thread, time::Duration};

use anyhow::{Result, bail, ensure};
use ureq::http::{Method, StatusCode};

use super::{
    auth::{self, Authorizations},
    message::{Body, Request, Response},
    mirror::{self, Mirror},
    transport::{self, Transport},
    url,
};
use crate::progress::Observer;

pub const ATTEMPTS: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const REDIRECTS: usize = 10;

pub struct Network<'a> {
    pub mirrors: Vec<Mirror>,
    /// Absent when offline.
    pub transport: Option<Transport>,
    pub authorizations: Authorizations,
    pub observer: &'a dyn Observer,
}

impl<'a> Network<'a> {
    /// Trusts the system's certificate authorities, and those in `ca_files`.
    pub fn new(
        mirrors: Vec<Mirror>,
        ca_files: &[PathBuf],
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let transport = Some(Transport::new(ca_files)?);
        Ok(Self {
            mirrors,
            transport,
            ..Self::offline(observer)
        })
    }

    pub fn offline(observer: &'a dyn Observer) -> Self {
        let authorizations = Authorizations::default();
        Self {
            mirrors: Vec::new(),
            transport: None,
            authorizations,
            observer,
        }
    }

    pub fn is_offline(&self) -> bool {
        self.transport.is_none()
    }

    /// A request for an upstream URL, sent to its mirror if it has one.
    pub(crate) fn get(&self, upstream: &str) -> Request<'static> {
        let url = mirror::rewrite(&self.mirrors, upstream);
        Request::new(Method::GET, url.unwrap_or_else(|| upstream.to_owned()))
    }

    pub(crate) fn is_mirrored(&self, upstream: &str) -> bool {
        mirror::rewrite(&self.mirrors, upstream).is_some()
    }

    pub(crate) fn text(&self, upstream: &str) -> Result<String> {
        let bytes = self.send(&self.get(upstream))?.success()?.bytes(1 << 20)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Sends a request, and logs in where that is asked for. A server that it was redirected to gets no credentials.
    pub(crate) fn send(&self, request: &Request) -> Result<Response> {
        let response = self.send_with_credentials(request)?;
        let is_redirected = request
            .scope
            .as_ref()
            .is_some_and(|scope| !url::same_origin(&response.url, scope));
        if !is_redirected
            || response.status() != StatusCode::UNAUTHORIZED
            || !request.method.is_safe()
        {
            return Ok(response);
        }
        let Some(token) = auth::authorization(&|it| self.send(it), &response.url, &response, None)?
        else {
            return Ok(response);
        };
        let moved = Request {
            scope: Some(response.url.clone()),
            url: response.url,
            ..request.clone()
        };
        self.persist(&moved, Some(&token))
    }

    fn send_with_credentials(&self, request: &Request) -> Result<Response> {
        let Some(scope) = &request.scope else {
            return self.persist(request, None);
        };
        let known = self.authorizations.known(scope);
        let mut response = self.persist(request, known.as_deref())?;
        if known.is_some() && response.hides_its_challenge() && matches!(request.body, Body::None) {
            response = self.persist(request, None)?;
        }
        if response.status() != StatusCode::UNAUTHORIZED || !url::same_origin(&response.url, scope)
        {
            return Ok(response);
        }
        match self
            .authorizations
            .answer(&|it| self.send(it), self.observer, scope, &response)?
        {
            Some(authorization) => self.persist(request, Some(&authorization)),
            None => Ok(response),
        }
    }

    fn persist(&self, request: &Request, authorization: Option<&str>) -> Result<Response> {
        match request.is_sent_once {
            true => self.follow(request, authorization),
            false => self.repeat(&request.url, || self.follow(request, authorization)),
        }
    }

    /// Tries again while a failure may pass.
    pub(crate) fn repeat(
        &self,
        url: &str,
        exchange: impl Fn() -> Result<Response>,
    ) -> Result<Response> {
        let mut attempt = 1;
        loop {
            let result = exchange();
            let (reason, asked) = match &result {
                Ok(response) if response.is_transient() => {
                    (response.status().to_string(), response.retry_after())
                }
                Err(error) if transport::is_transient(error) => {
                    (error.root_cause().to_string(), None)
                }
                _ => return result,
            };
            if attempt == ATTEMPTS || asked.is_some_and(|wait| wait > LONGEST_WAIT) {
                return result;
            }
            self.back_off(url, &reason, attempt, asked);
            attempt += 1;
        }
    }

    pub(crate) fn back_off(&self, url: &str, reason: &str, attempt: u32, asked: Option<Duration>) {
        let wait = asked.unwrap_or(Duration::from_millis(250 << attempt));
        let seconds = wait.as_secs_f32();
        self.observer.warn(&format!(
            "{}: {reason}; trying again in {seconds} s",
            url::shown(url)
        ));
        thread::sleep(wait);
    }

    fn follow(&self, request: &Request, authorization: Option<&str>) -> Result<Response> {
        let Some(transport) = &self.transport else {
            bail!(
                "it needs {}, and --offline forbids that; leave the flag out, or fill the store with `build --from OLD.kb`",
                url::shown(&request.url),
            );
        };
        let home = request.scope.as_ref().unwrap_or(&request.url);
        let mut url = request.url.clone();
        for _ in 0..=REDIRECTS {
            self.observer
                .detail(&format!("{} {}", request.method, url::shown(&url)));
            let authorization = authorization.filter(|_| url::same_origin(&url, home));
            let inner = transport.exchange(request, &url, authorization)?;
            let response = Response { url, inner };
            if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
                return Ok(response);
            }
            url = response.location()?;
            // The one POST with a body is for a token, and that body is a credential.
            let holds_secret = request.method == Method::POST && request.scope.is_none();
            ensure!(
                !holds_secret || url::same_origin(&url, home),
                "{} redirects a login to another host",
                url::shown(home),
            );
        }
        bail!(
            "{} redirects more than {REDIRECTS} times",
            url::shown(&request.url)
        )
    }
}
