//! One repository, over the OCI distribution protocol.

use std::fs::File;

use anyhow::{Result, ensure};
use kbundle_bundles::{Digest, oci};
use ureq::http::{Method, StatusCode};

use super::{
    client::Network,
    message::{Body, Request, Response},
    mirror::{self, Endpoint},
    url,
};

pub struct Repository<'a> {
    network: &'a Network<'a>,
    /// Its path within the registry.
    pub name: String,
    base: String,
    pub is_mirror: bool,
}

impl<'a> Repository<'a> {
    /// Where `repository` is fetched from: its registry, or that registry's mirror.
    pub fn source(network: &'a Network<'a>, repository: &str) -> Self {
        let (registry, _) = repository.split_once('/').unwrap_or_default();
        match mirror::for_registry(&network.mirrors, registry) {
            Some(mirror) => Self {
                is_mirror: true,
                ..Self::at(network, mirror, repository)
            },
            None => Self::at(network, &Endpoint::upstream(registry), repository),
        }
    }

    pub fn at(network: &'a Network<'a>, endpoint: &Endpoint, repository: &str) -> Self {
        let name = endpoint.name_of(repository);
        let base = format!("{}/v2/{name}", endpoint.origin());
        Self {
            network,
            name,
            base,
            is_mirror: false,
        }
    }

    /// `reference` is a tag or a digest.
    pub fn manifest(&self, reference: &str) -> Request<'static> {
        let url = format!("{}/manifests/{reference}", self.base);
        self.request(Method::GET, url)
            .header("accept", oci::accepted())
    }

    pub fn blob(&self, digest: Digest) -> Request<'static> {
        self.request(Method::GET, format!("{}/blobs/{digest}", self.base))
    }

    pub fn has_blob(&self, digest: Digest) -> Result<bool> {
        Ok(self.head(self.blob(digest))?.is_some())
    }

    /// The digest that a tag or a digest stands for, if the registry has it.
    pub fn digest_of(&self, reference: &str) -> Result<Option<Digest>> {
        let response = self.head(self.manifest(reference))?;
        Ok(response.and_then(|it| it.header("docker-content-digest")?.parse().ok()))
    }

    /// Uploads a blob, unless the registry can link it from the repository `twin`.
    /// Says whether it was sent.
    pub fn put_blob(&self, digest: Digest, file: &File, twin: Option<&str>) -> Result<bool> {
        let digest = digest.to_string();
        let mut start = format!("{}/blobs/uploads/", self.base);
        if let Some(twin) = twin {
            start = url::with_query(&start, &[("mount", &digest), ("from", twin)]);
        }
        let start = Request {
            body: Body::Bytes(&[]),
            is_sent_once: true,
            ..self.request(Method::POST, start)
        };
        let was_sent = std::cell::Cell::new(false);
        // A session that has taken part of a blob refuses its beginning.
        let upload = || {
            let session = self.network.send(&start)?;
            if session.status() == StatusCode::CREATED || !session.status().is_success() {
                return Ok(session);
            }
            was_sent.set(true);
            let url = url::with_query(&session.location()?, &[("digest", &digest)]);
            let put = Request {
                body: Body::File(file),
                is_sent_once: true,
                ..self.request(Method::PUT, url)
            };
            self.network
                .send(&put.header("content-type", "application/octet-stream"))
        };
        self.network.repeat(&start.url, upload)?.success()?;
        Ok(was_sent.get())
    }

    pub fn put_manifest(
        &self,
        reference: &str,
        media_type: &str,
        bytes: &[u8],
    ) -> Result<Response> {
        let url = format!("{}/manifests/{reference}", self.base);
        let put = Request {
            body: Body::Bytes(bytes),
            ..self.request(Method::PUT, url)
        };
        let response = self.network.send(&put.header("content-type", media_type))?;
        let stored = response
            .header("docker-content-digest")
            .and_then(|it| it.parse().ok());
        ensure!(
            stored.is_none_or(|stored: Digest| stored == Digest::of(bytes)),
            "the registry rewrote the manifest of {}, so its digest is lost",
            self.name,
        );
        Ok(response)
    }

    /// Some registries deny a repository that does not exist yet. Wrong credentials show at the upload.
    fn head(&self, get: Request) -> Result<Option<Response>> {
        let response = self.network.send(&Request {
            method: Method::HEAD,
            ..get
        })?;
        match response.status() {
            StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Ok(None),
            _ => response.success().map(Some),
        }
    }

    fn request(&self, method: Method, url: String) -> Request<'static> {
        // Tokens for reading and writing differ, and neither should displace the other.
        let access = if method == Method::GET {
            "pull"
        } else {
            "push"
        };
        Request {
            scope: Some(format!("{}#{access}", self.base)),
            ..Request::new(method, url)
        }
    }
}
