//! HTTP, with mirrors, credentials, redirects and retries; and the registry protocol on top.

mod auth;
mod mirror;
mod registry;
mod transport;
pub mod url;

use std::{fs::File, io::Read, path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use mirror::{Endpoint, Mirror};
pub use registry::Repository;
use ureq::http::{Method, StatusCode};

use self::{auth::Authorizations, transport::Transport};
use crate::Observer;

pub const ATTEMPTS: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const REDIRECTS: usize = 10;

pub struct Network<'a> {
    mirrors: Vec<Mirror>,
    /// Absent when offline.
    transport: Option<Transport>,
    authorizations: Authorizations,
    observer: &'a dyn Observer,
}

#[derive(Clone)]
pub struct Request<'a> {
    pub method: Method,
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: Body<'a>,
    /// The URL whose credentials the request may carry, and under which they are remembered.
    /// Without one it carries none but those in its headers.
    pub scope: Option<String>,
    /// It is part of an exchange that can only be repeated whole.
    pub is_sent_once: bool,
}

/// A body that can be sent again.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    None,
    Bytes(&'a [u8]),
    File(&'a File),
}

pub struct Response {
    /// Where the answer came from, after redirects.
    pub url: String,
    inner: ureq::http::Response<ureq::Body>,
}

impl Request<'_> {
    pub fn new(method: Method, url: String) -> Self {
        let scope = Some(url::origin(&url).to_owned());
        Self {
            method,
            url,
            headers: Vec::new(),
            body: Body::None,
            scope,
            is_sent_once: false,
        }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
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

    /// Sends a request, and again with credentials if its own server asks for them.
    pub(crate) fn send(&self, request: &Request) -> Result<Response> {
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
        match self.authorizations.answer(self, scope, &response)? {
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

impl Response {
    /// To an expired token, Harbor offers only Basic and ECR answers 400. Without one, both name their token server.
    fn hides_its_challenge(&self) -> bool {
        let offer = self.header("www-authenticate").unwrap_or_default();
        match self.status() {
            StatusCode::UNAUTHORIZED => !offer.to_lowercase().contains("bearer"),
            status => status == StatusCode::BAD_REQUEST,
        }
    }

    pub fn status(&self) -> StatusCode {
        self.inner.status()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.inner.headers().get(name)?.to_str().ok()
    }

    pub fn length(&self) -> Option<u64> {
        self.header("content-length")?.parse().ok()
    }

    pub fn location(&self) -> Result<String> {
        let from = url::shown(&self.url);
        let location = self
            .header("location")
            .with_context(|| format!("{from} gave no Location"))?;
        let url = url::join(&self.url, location);
        ensure!(
            url.starts_with("https://") || self.url.starts_with("http://"),
            "{from} redirects from HTTPS to plain HTTP, which is refused",
        );
        Ok(url)
    }

    pub fn into_reader(self) -> impl Read {
        self.inner.into_body().into_reader()
    }

    pub fn bytes(self, limit: u64) -> Result<Vec<u8>> {
        let from = url::shown(&self.url);
        let mut bytes = Vec::new();
        let read = self.into_reader().take(limit + 1).read_to_end(&mut bytes);
        read.with_context(|| format!("reading {from}"))?;
        ensure!(
            bytes.len() as u64 <= limit,
            "{from} is over the limit of {limit} bytes"
        );
        Ok(bytes)
    }

    /// Turns any status but success into an error with its remedy.
    pub fn success(self) -> Result<Self> {
        let status = self.status();
        if status.is_success() {
            return Ok(self);
        }
        let remedy = match status.as_u16() {
            401 | 403 => format!(
                "; check the name, and the credentials that `docker login {}` keeps in config.json",
                url::authority(&self.url),
            ),
            404 => "; check the name and the version".to_owned(),
            429 => "; wait, log in, or use --mirror".to_owned(),
            500.. => "; try again later".to_owned(),
            _ => String::new(),
        };
        let from = url::shown(&self.url);
        let explanation = self
            .bytes(1 << 16)
            .ok()
            .and_then(|body| registry::explanation(&body));
        let explanation = explanation.map(|it| format!(" ({it})")).unwrap_or_default();
        Err(anyhow!("{from} answered {status}{explanation}{remedy}"))
    }

    fn is_transient(&self) -> bool {
        matches!(self.status().as_u16(), 408 | 429 | 500 | 502..=599)
    }

    fn retry_after(&self) -> Option<Duration> {
        self.header("retry-after")?
            .parse()
            .ok()
            .map(Duration::from_secs)
    }
}
