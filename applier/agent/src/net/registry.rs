//! Asks the site's registry which images it has.

use std::{fs, time::Duration};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};

use kbundle_protocol::AskRegistry;
use ureq::{
    config::Config,
    http::{StatusCode, Uri},
    tls::RootCerts,
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{DefaultConnector, NextTimeout},
    },
};

use super::reach;
use crate::kube::http;

const TRUST_STORES: [&str; 2] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
];

/// A registry that wants a token, or does not answer, is given the benefit of the doubt.
pub fn lacking(
    AskRegistry {
        registry,
        accept,
        mut manifests,
    }: AskRegistry,
) -> Result<Vec<String>> {
    let stores = TRUST_STORES
        .into_iter()
        .filter_map(|it| fs::read_to_string(it).ok());
    let roots = http::certificates(
        Vec::from_iter(stores.chain(registry.ca))
            .join("\n")
            .as_bytes(),
    );
    let config = Config::builder()
        .tls_config(
            http::tls()
                .root_certs(RootCerts::new_with_certs(&roots))
                .build(),
        )
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(Duration::from_secs(5)));
    let client = ureq::Agent::with_parts(config.build(), DefaultConnector::new(), NameServices);
    let mut answers = true;
    manifests.retain(|manifest| {
        let mut request = client
            .head(format!("{}/{manifest}", registry.url))
            .header("accept", &accept);
        if let Some(login) = &registry.login {
            request = request.header(
                "authorization",
                format!("Basic {}", BASE64_STANDARD.encode(login.expose())),
            );
        }
        let status = answers
            .then(|| request.call().ok())
            .flatten()
            .map(|it| it.status());
        answers = status.is_some();
        status == Some(StatusCode::NOT_FOUND)
    });
    Ok(manifests)
}

#[derive(Debug)]
struct NameServices;

impl Resolver for NameServices {
    fn resolve(
        &self,
        uri: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let target = uri.scheme().zip(uri.authority());
        let target = target
            .and_then(|(scheme, authority)| DefaultResolver::host_and_port(scheme, authority));
        let address = target.and_then(|it| reach::resolve(&it).ok());
        let mut addresses = self.empty();
        addresses.push(address.ok_or(ureq::Error::HostNotFound)?);
        Ok(addresses)
    }
}
