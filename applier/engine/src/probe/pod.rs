//! The probe's pod. It goes through the API like any other, and where admission refuses or alters it, runs as a static pod.

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1;
use kbundle_bundles::Purpose;
use kbundle_planner::{
    kube::objects::{KubeNode, has_ended, images, text, trouble},
    model::Node,
    render::artifacts,
};
use kbundle_protocol::{EndProbe, FindProbe, PROBE_PREFIX, PROBE_VARIABLE, StartStaticProbe};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::Probe;
use crate::{
    kube::{self, api::Api, path},
    random::random_hex,
    transport::Agent,
};

const LABEL: &str = "kbundle-probe";
/// One that a killed run left ends by itself after so many seconds.
const DEADLINE: u64 = 3600;
/// Most pods have started after this long.
const START_TIME: Duration = Duration::from_secs(3);

pub enum Start {
    Running(Vec<std::net::IpAddr>),
    /// Why it does not run yet.
    Waiting(String),
    /// The kubelet has no room for it.
    Full(String),
}

#[derive(Clone, Copy)]
enum Way {
    Untried,
    Api,
    /// Admission refuses or alters it.
    Static,
}

pub struct Pod<'a> {
    pub name: String,
    pub node: &'a Node<'a>,
    api: &'a Api<'a>,
    agent: &'a Agent,
    image: String,
    way: Cell<Way>,
    /// After a first try that failed by chance, the kubelet would wait ten seconds. Another pod need not.
    retries: Cell<u8>,
    /// When it was made, or its events were last read.
    checked: Cell<Instant>,
}

/// The probes' pods, on one node or on all.
pub async fn list(api: &Api<'_>, node: Option<&Node<'_>>) -> Result<Vec<Value>> {
    let pods = path::system::<v1::Pod>().labels(&format!("app.kubernetes.io/name={LABEL}"));
    api.list(&pods.on_node(node.map(|it| it.name.as_str())))
        .await
}

/// Deletes the pods of earlier probes, on one node or on all.
pub async fn sweep(api: &Api<'_>, node: Option<&Node<'_>>) -> Result<()> {
    for pod in list(api, node).await? {
        delete(api, text(&pod["metadata"]["name"])).await?;
    }
    Ok(())
}

async fn delete(api: &Api<'_>, name: &str) -> Result<()> {
    api.delete(
        &path::system::<v1::Pod>()
            .named(name)
            .with("gracePeriodSeconds=0"),
    )
    .await
}

impl<'a> Pod<'a> {
    pub fn new(probe: &Probe<'a>, node: &'a Node<'a>) -> Result<Self> {
        let image = artifacts::image(probe.desired, node, Purpose::Pause)
            .context("the bundle has no pause image")?;

        Ok(Self {
            name: format!("{PROBE_PREFIX}{}", random_hex(4)),
            node,
            api: probe.api,
            agent: probe.fleet.agent(node.id()),
            image: image.name(),
            way: Cell::new(Way::Untried),
            retries: Cell::new(2),
            checked: Cell::new(Instant::now()),
        })
    }

    pub fn manifest(&self) -> Value {
        let metadata = json!({"name": self.name, "namespace": "kube-system", "labels": {"app.kubernetes.io/name": LABEL}});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec()})
    }

    /// The pod's spec. It meets the `restricted` level of Pod Security.
    pub fn spec(&self) -> Value {
        json!({
            "nodeName": self.node.name.as_str(),
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "activeDeadlineSeconds": DEADLINE,
            "terminationGracePeriodSeconds": 0,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "probe",
                "image": self.image,
                "imagePullPolicy": "IfNotPresent",
                "env": [{"name": PROBE_VARIABLE, "value": self.name}],
                "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            }],
        })
    }

    /// The name of its object, which for a static pod is the kubelet's mirror of it.
    fn object_name(&self) -> String {
        match self.way.get() {
            Way::Static => format!("{}-{}", self.name, self.node.name),
            _ => self.name.clone(),
        }
    }

    /// Takes it one step towards running.
    pub async fn start(&self) -> Result<Start> {
        let way = self.way.get();
        if let Way::Untried = way {
            return self.create().await;
        } else if let Some(addresses) = self
            .agent
            .call(FindProbe {
                name: self.name.clone(),
            })
            .await?
        {
            return Ok(Start::Running(addresses));
        }
        let pod = self
            .api
            .find::<Value>(&path::system::<v1::Pod>().named(self.object_name()))
            .await?;
        let waiting = || Start::Waiting("its container has not started".to_owned());
        Ok(match (pod, way) {
            (Some(pod), Way::Api) if has_ended(&pod) => {
                delete(self.api, &self.name).await?;
                self.way.set(Way::Untried);
                let (reason, message) = (
                    text(&pod["status"]["reason"]),
                    text(&pod["status"]["message"]),
                );
                match reason.starts_with("OutOf") {
                    true => Start::Full(message.to_owned()),
                    false => Start::Waiting(format!("the kubelet turned it away: {message}")),
                }
            }
            (Some(pod), Way::Api) if self.retries.get() > 0 && self.has_failed_once(&pod).await => {
                self.retries.update(|left| left - 1);
                delete(self.api, &self.name).await?;
                self.way.set(Way::Untried);
                waiting()
            }
            (Some(pod), _) => Start::Waiting(
                trouble(&pod)
                    .split_once(": ")
                    .unwrap_or_default()
                    .1
                    .to_owned(),
            ),
            // Another run's probe has taken it for a leftover.
            (None, Way::Api) => {
                self.way.set(Way::Untried);
                waiting()
            }
            (None, _) => waiting(),
        })
    }

    /// The API server reads all of a namespace's events to answer, so this asks seldom, and not about a pod that is on time.
    async fn has_failed_once(&self, pod: &Value) -> bool {
        if self.checked.get().elapsed() < START_TIME {
            return false;
        }
        self.checked.set(Instant::now());
        let is_failure = |event: &Value| {
            event["involvedObject"]["uid"] == pod["metadata"]["uid"]
                && text(&event["reason"]).starts_with("FailedCreate")
        };
        self.warnings().await.iter().any(is_failure)
    }

    async fn create(&self) -> Result<Start> {
        let (manifest, waiting) = (
            self.manifest(),
            Start::Waiting("it has only just been made".to_owned()),
        );
        let essence = |pod: &Value| {
            let spec = &pod["spec"];
            json!([
                Vec::from_iter(images(spec)),
                spec["containers"][0]["imagePullPolicy"],
                spec["runtimeClassName"]
            ])
        };
        // A webhook that does not answer is given less time than the agent gives the API.
        let stored = self
            .api
            .try_create(&path::system::<v1::Pod>().with("timeout=4s"), &manifest)
            .await?;
        if stored.is_ok_and(|stored| essence(&stored) == essence(&manifest)) {
            self.way.set(Way::Api);
            self.checked.set(Instant::now());
            return Ok(waiting);
        }
        delete(self.api, &self.name).await?;
        // The kubelet would evict another pod to make room for a static one.
        let node: KubeNode = self.api.get(&kube::node(&self.node.name)).await?;
        let pods = kube::pods_on(self.api, self.node.name.as_str()).await?;
        let running = pods.iter().filter(|pod| !has_ended(pod)).count() as u64;
        if let Some(most) = node.max_pods().filter(|&most| running + 2 > most) {
            return Ok(Start::Full(format!(
                "it runs {running} pods, of at most {most}"
            )));
        }
        self.way.set(Way::Static);
        let start = StartStaticProbe {
            name: self.name.clone(),
            manifest: manifest.to_string(),
        };
        self.agent.call(start).await.map(|()| waiting)
    }

    /// The pod's warning events. Empty if they cannot be read.
    async fn warnings(&self) -> Vec<Value> {
        let path = path::system::<v1::Event>().fields(&format!(
            "type=Warning,involvedObject.name={}",
            self.object_name()
        ));
        self.api.list(&path).await.unwrap_or_default()
    }

    pub async fn last_warning(&self) -> Option<String> {
        let events = self.warnings().await;
        let last = events
            .iter()
            .max_by_key(|event| text(&event["lastTimestamp"]))?;
        Some(text(&last["message"]).to_owned())
    }

    pub async fn end(&self) -> Result<()> {
        let ended = self
            .agent
            .call(EndProbe {
                name: self.name.clone(),
            })
            .await;
        ended.and(delete(self.api, &self.object_name()).await)
    }
}
