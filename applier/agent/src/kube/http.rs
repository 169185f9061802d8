//! Speaks to the API and to etcd from this host, so their credentials never leave it.

use std::{
    fs,
    io::Read,
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kbundle_protocol::{AgentError, ErrorKind, Http, HttpReply, Server, Watch, paths};
use serde_json::Value;
use ureq::{
    http::Uri,
    tls::{
        self, Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, TlsConfigBuilder,
    },
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{DefaultConnector, NextTimeout},
    },
};

use super::certificates::{KUBELET_KUBECONFIG, user_pem};
use crate::net::reach;

const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_BODY: u64 = 48 << 20;

/// As PEM.
#[derive(Clone, PartialEq)]
struct Credentials {
    ca: Vec<u8>,
    certificate: Vec<u8>,
    key: Vec<u8>,
}

fn read(path: &str) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("reading {path}"))
}

fn credentials(server: Server) -> Result<Credentials> {
    if server == Server::Etcd {
        let read = |name| read(&format!("/etc/kubernetes/pki/etcd/{name}"));
        let (certificate, key) = (
            read("healthcheck-client.crt")?,
            read("healthcheck-client.key")?,
        );
        return Ok(Credentials {
            ca: read("ca.crt")?,
            certificate,
            key,
        });
    }
    of_kubeconfig(paths::ADMIN_KUBECONFIG)
}

fn of_kubeconfig(path: &str) -> Result<Credentials> {
    let [certificate, key] =
        ["client-certificate", "client-key"].map(|key| user_pem(path.as_ref(), key));
    let (certificate, key) = (certificate?, key?);
    ensure!(
        !certificate.is_empty() && !key.is_empty(),
        "{path} holds no client certificate"
    );
    Ok(Credentials {
        ca: read(paths::CLUSTER_CA)?,
        certificate,
        key,
    })
}

pub fn certificates(pem: &[u8]) -> Vec<Certificate<'static>> {
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    tls::parse_pem(pem).filter_map(certificate).collect()
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but keeps the agent small"
)]
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn tls() -> TlsConfigBuilder {
    TlsConfig::builder().unversioned_rustls_crypto_provider(cryptography())
}

pub fn client(server: Server, limit: Duration) -> Result<ureq::Agent> {
    client_with(credentials(server)?, limit)
}

/// A client with the kubelet's identity.
pub fn kubelets_client(limit: Duration) -> Result<ureq::Agent> {
    client_with(of_kubeconfig(KUBELET_KUBECONFIG)?, limit)
}

fn client_with(
    Credentials {
        ca,
        certificate,
        key,
    }: Credentials,
    limit: Duration,
) -> Result<ureq::Agent> {
    let identity =
        ClientCert::new_with_certs(&certificates(&certificate), PrivateKey::from_pem(&key)?);
    let tls = tls()
        .root_certs(RootCerts::new_with_certs(&certificates(&ca)))
        .client_cert(Some(identity))
        .build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(limit))
        .max_idle_connections_per_host(10)
        .user_agent("kbundle")
        .build();
    Ok(agent(config))
}

pub fn agent(config: ureq::config::Config) -> ureq::Agent {
    ureq::Agent::with_parts(config, DefaultConnector::new(), HostsResolver)
}

/// Resolves names as the host's own programs do.
#[derive(Debug)]
struct HostsResolver;

impl Resolver for HostsResolver {
    fn resolve(
        &self,
        uri: &Uri,
        _: &ureq::config::Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let address = (uri.scheme().zip(uri.authority()))
            .and_then(|(scheme, authority)| DefaultResolver::host_and_port(scheme, authority))
            .and_then(|target| reach::resolve(&target).ok());
        let mut addresses = self.empty();
        addresses.push(address.ok_or(ureq::Error::HostNotFound)?);
        Ok(addresses)
    }
}

/// A client of the API that keeps its connections for as long as the credentials stay the same.
fn shared_client() -> Result<ureq::Agent> {
    static KEPT: Mutex<Option<(Credentials, ureq::Agent)>> = Mutex::new(None);
    let current = credentials(Server::Api)?;
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, client)) = kept.as_ref().filter(|it| it.0 == current) {
        return Ok(client.clone());
    }
    let client = client_with(current.clone(), TIME_LIMIT)?;
    *kept = Some((current, client.clone()));
    Ok(client)
}

pub fn watch(Watch { address, path }: Watch) -> Result<bool> {
    let client = shared_client()?;
    let response = Json { client, address }.open("GET", &path, &Value::Null)?;
    ensure!(response.status().is_success(), "the watch was refused");
    Ok(response.into_body().into_reader().read(&mut [0])? > 0)
}

pub fn request(call: Http) -> Result<HttpReply> {
    // A server is ready only if it takes new connections, with a certificate that holds.
    let client = match call.server == Server::Api && call.path != "/readyz" {
        true => shared_client()?,
        false => client(call.server, TIME_LIMIT)?,
    };
    let request = ureq::http::Request::builder()
        .method(&*call.method)
        .uri(format!("https://{}{}", call.address, call.path))
        .header("accept", "application/json");
    let response = match &call.body {
        Some(body) => client.run(
            request
                .header("content-type", call.content_type)
                .body(body.expose())?,
        ),
        None => client.run(request.body(())?),
    };
    let unanswered = |error: ureq::Error| {
        // rustls's words, for either end's certificate.
        let kind = match error.to_string().to_lowercase().contains("expired") {
            true => ErrorKind::CertificateExpired,
            false => ErrorKind::Other,
        };
        AgentError::new(kind, format!("{} does not answer: {error}", call.address))
    };
    let mut response = response.map_err(unanswered)?;
    let body = response
        .body_mut()
        .with_config()
        .limit(MAX_BODY)
        .read_to_string()?;
    Ok(HttpReply {
        status: response.status().as_u16(),
        body: body.into(),
    })
}

/// One server's JSON interface, over connections that are kept.
pub struct Json {
    client: ureq::Agent,
    address: SocketAddr,
}

impl Json {
    pub fn new(server: Server, address: SocketAddr, limit: Duration) -> Result<Self> {
        Ok(Self {
            client: client(server, limit)?,
            address,
        })
    }

    pub fn open(
        &self,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<ureq::http::Response<ureq::Body>> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.address))
            .header("content-type", "application/json");
        let response = match body {
            Value::Null => self.client.run(request.body(())?),
            body => self.client.run(request.body(&*body.to_string())?),
        };
        response.with_context(|| format!("{} does not answer", self.address))
    }

    /// The status and the body, which is null unless it is JSON.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<(u16, Value)> {
        let mut response = self.open(method, path, body)?;
        let text = response
            .body_mut()
            .with_config()
            .limit(MAX_BODY)
            .read_to_string()?;
        Ok((
            response.status().as_u16(),
            serde_json::from_str(&text).unwrap_or_default(),
        ))
    }

    /// The body of a request that must succeed.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let (status, reply) = self.send(method, path, body)?;
        ensure!(
            status / 100 == 2,
            "{path} answered {status}: {}",
            reply["message"].as_str().unwrap_or_default()
        );
        Ok(reply)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call("GET", path, &Value::Null)
    }
}
