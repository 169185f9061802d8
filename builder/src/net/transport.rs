//! One HTTP exchange, with the certificate authorities and the proxy that it needs.

use std::{
    env, fs,
    io::{ErrorKind, Seek},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use ureq::{
    Agent, AsSendBody, Proxy,
    http::{self, Uri},
    tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem},
};

use super::{
    message::{Body, Request},
    url,
};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

pub struct Transport {
    private_roots: Vec<Certificate<'static>>,
    /// Made on first use, so that a build from the store reads no certificates.
    agent: OnceLock<Agent>,
}

impl Transport {
    pub fn new(ca_files: &[PathBuf]) -> Result<Self> {
        let mut private_roots = Vec::new();
        for path in ca_files {
            let pem = fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
            let before = private_roots.len();
            private_roots.extend(parse_pem(&pem).map_while(Result::ok).filter_map(
                |item| match item {
                    PemItem::Certificate(certificate) => Some(certificate),
                    _ => None,
                },
            ));
            ensure!(
                private_roots.len() > before,
                "{} holds no PEM certificate",
                path.display()
            );
        }
        Ok(Self {
            private_roots,
            agent: OnceLock::new(),
        })
    }

    pub fn exchange(
        &self,
        request: &Request,
        url: &str,
        authorization: Option<&str>,
    ) -> Result<http::Response<ureq::Body>> {
        let uri: Uri = url
            .parse()
            .map_err(|_| anyhow!("{} is not a URL", url::shown(url)))?;
        let proxy = proxy_for(&uri)?;
        let through = proxy
            .as_ref()
            .map(|proxy| format!(" through the proxy {}", proxy.host()));
        let mut head = http::Request::builder().method(&request.method).uri(uri);
        for (name, value) in &request.headers {
            if *name != "authorization" || url::same_origin(url, &request.url) {
                head = head.header(*name, value);
            }
        }
        if let Some(authorization) = authorization {
            head = head.header("authorization", authorization);
        }
        let result = match request.body {
            Body::None => self.run(head, (), proxy),
            Body::Bytes(bytes) => self.run(head, bytes, proxy),
            Body::File(mut file) => {
                file.rewind()?;
                self.run(head, file, proxy)
            }
        };
        result.map_err(|error| {
            let hint = match error.to_string() {
                text if text.contains("UnknownIssuer") => " (--ca-file adds a private CA)",
                text if text.contains("corrupt message") => " (for plain HTTP, write http://)",
                _ => "",
            };
            let through = through.unwrap_or_default();
            anyhow!(error).context(format!("can't reach {}{through}{hint}", url::shown(url)))
        })
    }

    fn run(
        &self,
        head: http::request::Builder,
        body: impl AsSendBody,
        proxy: Option<Proxy>,
    ) -> Result<http::Response<ureq::Body>, ureq::Error> {
        let agent = self.agent.get_or_init(|| self.new_agent());
        agent.run(
            agent
                .configure_request(head.body(body)?)
                .proxy(proxy)
                .build(),
        )
    }

    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
    )]
    fn new_agent(&self) -> Agent {
        let system = rustls_native_certs::load_native_certs().certs;
        let system = system
            .iter()
            .map(|der| Certificate::from_der(der).to_owned());
        let roots: Vec<_> = system.chain(self.private_roots.iter().cloned()).collect();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::new_with_certs(&roots));
        Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .user_agent(concat!("kbundle/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections_per_host(6)
            .timeout_resolve(PATIENCE)
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_per_write(PATIENCE)
            .timeout_per_read(PATIENCE.map(|patience| patience * 2))
            .build()
            .new_agent()
    }
}

/// Chooses by scheme, as curl does. ureq alone would send plain HTTP to `HTTPS_PROXY`.
fn proxy_for(uri: &Uri) -> Result<Option<Proxy>> {
    let names = match uri.scheme_str() {
        Some("https") => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
    };

    let setting = |name| Some((name, env::var(name).ok().filter(|it| !it.is_empty())?));
    let exemptions = ["no_proxy", "NO_PROXY"].into_iter().find_map(setting);
    let is_exempt = exemptions.is_some_and(|(_, list)| exempts(&list, uri));
    let Some((name, value)) = names.into_iter().find_map(setting).filter(|_| !is_exempt) else {
        return Ok(None);
    };
    let proxy = Proxy::new(&value)
        .ok()
        .filter(|_| !value.starts_with("socks"));
    Ok(Some(proxy.with_context(|| {
        format!("{name} is not the URL of an HTTP proxy")
    })?))
}

/// Reads `no_proxy` as curl and Go do: names with their subdomains, addresses, ranges, or `*`.
fn exempts(list: &str, uri: &Uri) -> bool {
    let host = uri
        .host()
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_ascii_lowercase();
    let matches = |entry: &str| match (
        entry.parse::<ipnet::IpNet>(),
        host.parse::<std::net::IpAddr>(),
    ) {
        (Ok(range), Ok(address)) => range.contains(&address),
        _ => {
            let name = entry.trim_start_matches(['*', '.']).to_ascii_lowercase();
            let with_port = uri.authority().is_some_and(|authority| *authority == *name);
            entry == "*" || with_port || host == name || host.ends_with(&format!(".{name}"))
        }
    };
    list.split([',', ' '])
        .filter(|entry| !entry.is_empty())
        .any(matches)
}

/// Whether the same request may well succeed in a moment.
pub fn is_transient(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ureq::Error::Timeout(_)) => true,
        Some(ureq::Error::Io(error)) => matches!(
            error.kind(),
            ErrorKind::ConnectionReset
                | ErrorKind::ConnectionAborted
                | ErrorKind::BrokenPipe
                | ErrorKind::UnexpectedEof
                | ErrorKind::TimedOut
        ),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_proxy_takes_its_usual_forms() {
        let exempts = |url: &str| {
            super::exempts(
                "other, corp.example,10.0.0.0/8,box:5000",
                &url.parse().unwrap(),
            )
        };
        for url in [
            "https://corp.example",
            "https://a.corp.example",
            "http://10.1.2.3:80",
            "http://box:5000",
        ] {
            assert!(exempts(url), "{url}");
        }
        for url in [
            "https://notcorp.example",
            "http://11.0.0.1",
            "http://box:5001",
        ] {
            assert!(!exempts(url), "{url}");
        }
    }
}
