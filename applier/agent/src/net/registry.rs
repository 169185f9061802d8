//! Asks the site's registry which images it has.

use std::{fs, time::Duration};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use kbundle_protocol::AskRegistry;
use ureq::{config::Config, http::StatusCode, tls::RootCerts};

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
    let client = http::agent(config.build());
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
