//! Requests to the Kubernetes API, which move on to another control plane when one fails.

use std::{cell::RefCell, collections::VecDeque, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::{
    kube::{ApiEndpoint, ETCD_PORT},
    model::{HostId, ObservedHost, membership},
};
use kbundle_protocol::{Http, HttpReply, Server};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::path::{self, ApiPath};
use crate::{fleet::Fleet, transport::Agent};

/// Long enough to ride out an etcd election or a change of members.
const PATIENCE: Duration = Duration::from_secs(45);
const PAUSE: Duration = Duration::from_millis(250);

/// Also how a disruption budget says "not yet".
const TOO_MANY_REQUESTS: u16 = 429;

pub struct Api<'a> {
    fleet: &'a Fleet<'a>,
    /// The first is the one in use.
    endpoints: RefCell<VecDeque<ApiEndpoint>>,
}

#[derive(serde::Deserialize)]
struct Page<T> {
    #[serde(default)]
    metadata: Value,
    items: Option<Vec<T>>,
}

struct Request<'a> {
    server: Server,
    method: &'a str,
    path: &'a str,
    body: Option<&'a Value>,
    content_type: &'static str,
    /// Admission may refuse it with any status, and asking again would not help.
    may_be_refused: bool,
}

impl<'a> Api<'a> {
    pub fn new(fleet: &'a Fleet<'a>) -> Self {
        let endpoint = |host: HostId| {
            Some(ApiEndpoint {
                host,
                address: fleet.hosts[host].facts.kubernetes.api_server?,
            })
        };
        let mut hosts = membership::endpoints(&fleet.hosts);
        hosts.sort_by_key(|&host| fleet.hosts[host].is_moving());
        Self::through(fleet, hosts.into_iter().filter_map(endpoint))
    }

    /// A client that asks only these control planes.
    pub fn through(fleet: &'a Fleet<'a>, endpoints: impl IntoIterator<Item = ApiEndpoint>) -> Self {
        Self {
            fleet,
            endpoints: RefCell::new(endpoints.into_iter().collect()),
        }
    }

    pub fn add(&self, endpoint: ApiEndpoint) {
        self.endpoints.borrow_mut().push_back(endpoint);
    }

    /// Sends no more requests to a control plane that is on its way out.
    pub fn forget(&self, host: HostId) {
        self.endpoints
            .borrow_mut()
            .retain(|endpoint| endpoint.host != host);
    }

    /// Asks a control plane that is about to restart last, as it would answer late or not at all.
    pub fn avoid(&self, host: HostId) {
        let mut endpoints = self.endpoints.borrow_mut();
        endpoints
            .make_contiguous()
            .sort_by_key(|it| it.host == host);
    }

    pub fn current(&self) -> Option<ApiEndpoint> {
        self.endpoints.borrow().front().copied()
    }

    pub fn host(&self) -> Option<&'a ObservedHost> {
        self.current()
            .map(|endpoint| &self.fleet.hosts[endpoint.host])
    }

    pub fn agent(&self) -> Result<&'a Agent> {
        Ok(self
            .fleet
            .agent(self.current().context("no control plane is up")?.host))
    }

    /// A control plane that is ready now.
    pub async fn healthy(&self) -> Result<ApiEndpoint> {
        self.wait_until_ready(PATIENCE).await
    }

    pub async fn wait_until_ready(&self, patience: Duration) -> Result<ApiEndpoint> {
        let request = Request::new("GET", "/readyz", None);
        let (endpoint, reply) = self.send(&request, patience).await?;
        succeeded(&request, reply).map(|_| endpoint)
    }

    /// Waits for one particular control plane, which need not be among the endpoints yet.
    pub async fn await_own(&self, endpoint: ApiEndpoint) -> Result<()> {
        let alone = Self::through(self.fleet, [endpoint]);
        alone.wait_until_ready(4 * PATIENCE).await.map(drop)
    }

    /// Asks one particular control plane once.
    pub async fn check_ready(fleet: &'a Fleet<'a>, endpoint: ApiEndpoint) -> Result<ApiEndpoint> {
        let alone = Self::through(fleet, [endpoint]);
        alone.wait_until_ready(Duration::ZERO).await
    }

    pub async fn is_ready_soon(&self, endpoint: ApiEndpoint) -> bool {
        let alone = Self::through(self.fleet, [endpoint]);
        alone.wait_until_ready(PATIENCE).await.is_ok()
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &ApiPath) -> Result<T> {
        self.find(path)
            .await?
            .with_context(|| format!("the cluster has no {path}"))
    }

    pub async fn find<T: DeserializeOwned>(&self, path: &ApiPath) -> Result<Option<T>> {
        let body = self
            .unless(404, Request::new("GET", &path.url()?, None))
            .await?;
        body.map(|body| serde_json::from_str(&body).with_context(|| format!("reading {path}")))
            .transpose()
    }

    /// All items of a collection, a page at a time.
    pub async fn list<T: DeserializeOwned>(&self, collection: &ApiPath) -> Result<Vec<T>> {
        self.list_where(collection, |_| true).await
    }

    /// The same, holding only those that are `wanted` in memory.
    pub async fn list_where<T: DeserializeOwned>(
        &self,
        collection: &ApiPath,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>> {
        let (mut items, mut token) = (Vec::new(), String::new());
        loop {
            let page: Page<T> = self
                .get(&collection.clone().limit(200).page(&token))
                .await?;
            items.extend(page.items.into_iter().flatten().filter(&wanted));
            match page.metadata["continue"].as_str() {
                None | Some("") => return Ok(items),
                Some(next) => token = next.to_owned(),
            }
        }
    }

    /// The object as it was stored, or why it was refused.
    pub async fn try_create(
        &self,
        collection: &ApiPath,
        object: &Value,
    ) -> Result<Result<Value, String>> {
        self.attempt(Request::new("POST", &collection.url()?, Some(object)))
            .await
    }

    /// A server-side apply that takes fields from other managers. It gives the object, or why it was refused.
    pub async fn try_apply(
        &self,
        path: &ApiPath,
        manager: &str,
        object: &Value,
    ) -> Result<Result<Value, String>> {
        let path = path
            .clone()
            .with(format!("fieldManager={manager}&force=true"))
            .url()?;
        self.attempt(Request {
            content_type: "application/apply-patch+yaml",
            ..Request::new("PATCH", &path, Some(object))
        })
        .await
    }

    async fn attempt(&self, request: Request<'_>) -> Result<Result<Value, String>> {
        let (_, reply) = self
            .send(
                &Request {
                    may_be_refused: true,
                    ..request
                },
                PATIENCE,
            )
            .await?;
        Ok(match reply.status {
            200..300 => Ok(serde_json::from_str(reply.body.expose())?),
            _ => Err(message(&reply)),
        })
    }

    /// Creates an object, or patches the one of its name.
    pub async fn put(&self, collection: &ApiPath, object: &Value) -> Result<()> {
        let url = collection.url()?;
        if self
            .unless(409, Request::new("POST", &url, Some(object)))
            .await?
            .is_none()
        {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            self.patch(&collection.clone().named(name), object).await?;
        }
        Ok(())
    }

    /// A JSON merge patch. False when it names a `resourceVersion` that is no longer the latest.
    pub async fn patch(&self, path: &ApiPath, patch: &Value) -> Result<bool> {
        let url = path.url()?;
        let request = Request::new("PATCH", &url, Some(patch));
        Ok(self.unless(409, request).await?.is_some())
    }

    /// Deletes an object, unless it is gone already.
    pub async fn delete(&self, path: &ApiPath) -> Result<()> {
        self.unless(404, Request::new("DELETE", &path.url()?, None))
            .await
            .map(drop)
    }

    /// Asks a pod to leave. `Some` says why it may not yet.
    pub async fn evict(&self, pod: &Value) -> Result<Option<String>> {
        let eviction = serde_json::json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod["name"]},
            "deleteOptions": {"preconditions": {"uid": pod["uid"]}},
        });
        let path = path::of::<Pod>(pod).subresource("/eviction").url()?;
        let request = Request::new("POST", &path, Some(&eviction));
        let (_, reply) = self.send(&request, PATIENCE).await?;
        match reply.status {
            // It is gone, or another has taken its name.
            404 | 409 => Ok(None),
            TOO_MANY_REQUESTS => Ok(Some(message(&reply))),
            _ => succeeded(&request, reply).map(|_| None),
        }
    }

    /// A call to etcd's JSON gateway. `None` is "not found".
    pub async fn etcd(&self, path: &str, body: &Value) -> Result<Option<String>> {
        self.unless(
            404,
            Request {
                server: Server::Etcd,
                ..Request::new("POST", path, Some(body))
            },
        )
        .await
    }

    /// Whether the API serves. One calls itself ready for some seconds after etcd has lost its quorum, so this also reads.
    pub async fn serves(&self) -> bool {
        let read = async {
            self.wait_until_ready(Duration::ZERO).await?;
            self.find::<Value>(&super::config_map(super::RECORD)).await
        };
        tokio::time::timeout(Duration::from_secs(25), read)
            .await
            .is_ok_and(|it| it.is_ok())
    }

    /// The body, or `None` for the one status that the caller expects.
    async fn unless(&self, expected: u16, request: Request<'_>) -> Result<Option<String>> {
        let (_, reply) = self.send(&request, PATIENCE).await?;
        if reply.status == expected {
            Ok(None)
        } else {
            succeeded(&request, reply).map(Some)
        }
    }

    /// Gives every control plane at least one try.
    async fn send(
        &self,
        request: &Request<'_>,
        patience: Duration,
    ) -> Result<(ApiEndpoint, HttpReply)> {
        let deadline = Instant::now() + patience;
        let mut tries = 0;
        loop {
            let endpoint = self.current().context("no control plane is up")?;
            let error = match self
                .fleet
                .agent(endpoint.host)
                .call(request.to(endpoint))
                .await
            {
                Ok(reply) if request.is_settled_by(reply.status) => {
                    return Ok((endpoint, reply));
                }
                Ok(reply) => refusal(request, &reply).into(),
                Err(error) => error,
            };
            tries += 1;
            let (count, any_connected) = self.pass_over(endpoint);
            if !any_connected || (tries >= count && Instant::now() >= deadline) {
                let host = self.fleet.hosts[endpoint.host].config.label();
                return Err(error.context(NoneServes(host)));
            }
            if tries % count == 0 {
                crate::wait::because("no API server answers", sleep(PAUSE)).await;
            }
        }
    }

    fn pass_over(&self, endpoint: ApiEndpoint) -> (usize, bool) {
        let mut endpoints = self.endpoints.borrow_mut();
        if endpoints.front() == Some(&endpoint) {
            endpoints.rotate_left(1);
        }
        (
            endpoints.len(),
            endpoints
                .iter()
                .any(|endpoint| self.fleet.agent(endpoint.host).check_connected().is_ok()),
        )
    }
}

impl<'a> Request<'a> {
    fn new(method: &'a str, path: &'a str, body: Option<&'a Value>) -> Self {
        let content_type = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        Self {
            server: Server::Api,
            method,
            path,
            body,
            content_type,
            may_be_refused: false,
        }
    }

    fn is_settled_by(&self, status: u16) -> bool {
        match status {
            TOO_MANY_REQUESTS => self.path.ends_with("/eviction"),
            403 | 500 | 504 if self.may_be_refused => true,
            // An API server that is starting refuses everyone until it has read its RBAC rules.
            401 | 403 | 500.. => false,
            _ => true,
        }
    }

    fn to(&self, endpoint: ApiEndpoint) -> Http {
        let port = if self.server == Server::Etcd {
            ETCD_PORT
        } else {
            endpoint.address.port()
        };
        Http {
            server: self.server,
            address: SocketAddr::new(endpoint.address.ip(), port),
            method: self.method.to_owned(),
            path: self.path.to_owned(),
            content_type: self.content_type.to_owned(),
            body: self.body.map(|body| body.to_string().into()),
        }
    }
}

fn succeeded(request: &Request, reply: HttpReply) -> Result<String> {
    if !(200..300).contains(&reply.status) {
        bail!(refusal(request, &reply));
    }
    Ok(reply.body.expose().to_owned())
}

fn message(reply: &HttpReply) -> String {
    let body = reply.body.expose();
    match serde_json::from_str::<Value>(body) {
        Ok(status) => status["message"].as_str().unwrap_or_default().to_owned(),
        // A health check lists its passed tests too.
        Err(_) => body
            .lines()
            .filter(|line| !line.starts_with("[+]"))
            .take(3)
            .collect::<Vec<_>>()
            .join("; "),
    }
}

/// An answer with a status that the request did not expect.
#[derive(Debug, thiserror::Error)]
#[error("{request} answered {status}: {message}")]
pub struct ApiError {
    request: String,
    pub status: u16,
    message: String,
}

fn refusal(request: &Request, reply: &HttpReply) -> ApiError {
    ApiError {
        request: format!("{} {}", request.method, request.path),
        status: reply.status,
        message: message(reply),
    }
}

/// The context of the last control plane's error.
#[derive(Debug, thiserror::Error)]
#[error("no control plane serves the request; last tried {0}")]
pub struct NoneServes(String);
