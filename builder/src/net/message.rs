//! An HTTP request and its response.

use std::{fs::File, io::Read, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use ureq::http::{Method, StatusCode};

use super::url;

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
    pub inner: ureq::http::Response<ureq::Body>,
}

impl Response {
    /// To an expired token, Harbor offers only Basic and ECR answers 400. Without one, both name their token server.
    pub fn hides_its_challenge(&self) -> bool {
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
        let explanation = self.bytes(1 << 16).ok().and_then(|body| explanation(&body));
        let explanation = explanation.map(|it| format!(" ({it})")).unwrap_or_default();
        Err(anyhow!("{from} answered {status}{explanation}{remedy}"))
    }

    pub fn is_transient(&self) -> bool {
        matches!(self.status().as_u16(), 408 | 429 | 500 | 502..=599)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.header("retry-after")?
            .parse()
            .ok()
            .map(Duration::from_secs)
    }
}

/// The message in a registry's error document.
pub fn explanation(body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Errors {
        errors: Vec<Message>,
    }
    #[derive(Deserialize)]
    struct Message {
        message: String,
    }
    let Errors { errors } = serde_json::from_slice(body).ok()?;
    Some(errors.first()?.message.chars().take(200).collect())
}
