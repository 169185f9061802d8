//! The running cluster, seen through any control plane that answers.

pub mod api;
pub mod drain;
pub mod etcd;
pub mod objects;
pub mod quorum;

use std::time::Duration;

use anyhow::{Context, Result};
use kbundle_manifests::inventory::{KubeProxy, PodNetwork, Profile, Role};
use kbundle_protocol::{Entry, Kept, PodLogs, Stage};
use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Event, Operator, Problem,
    fleet::{Fleet, Observed},
    render::{self, corefile, overlay::Overlay},
};
use api::Api;
use objects::{ConfigMap, KubeNode, List, Token};

pub const SYSTEM_CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
pub const SYSTEM_SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
pub const NODES: &str = "/api/v1/nodes";
pub const COREDNS: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
pub const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const COMPONENT_PODS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=tier%3Dcontrol-plane";
pub const RECORD: &str = "kbundle";

/// How long control planes get to come back, as they do after a power cut.
const PATIENCE: Duration = Duration::from_secs(90);

/// What kbundle knows of a cluster that it created or adopted, beyond kubeadm's own configuration. It lives in a ConfigMap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Record {
    pub vip: Option<std::net::IpAddr>,
    pub pod_network: PodNetwork,
    pub kube_proxy: KubeProxy,
    pub profile: Option<Profile>,
    /// For hosts that have no name server of their own.
    pub name_servers: Vec<std::net::IpAddr>,
    pub adopted: bool,
    /// The inventory's settings that are in force.
    pub applied: Overlay,
    /// The images that kube-proxy and CoreDNS were last brought to.
    pub addons: Vec<String>,
}

impl Record {
    pub async fn write(&self, api: &Api<'_>) -> Result<()> {
        let data = json!({"record": render::json(&Kept::new(self))});
        api.put(
            SYSTEM_CONFIG_MAPS,
            &json!({"metadata": {"name": RECORD}, "data": data}),
        )
        .await
    }
}

#[derive(Debug, Clone, Default)]
pub struct ClusterState {
    /// As PEM.
    pub ca: String,
    /// kubeadm's ClusterConfiguration.
    pub config: Value,
    /// The server that joining nodes are sent to.
    pub server: String,
    /// `None` for a cluster that kbundle neither created nor adopted.
    pub record: Option<Record>,
    pub nodes: Vec<KubeNode>,
    /// `None` when etcd is not the control planes' own.
    pub etcd: Option<Vec<etcd::Member>>,
    pub corefile: Option<String>,
    /// CoreDNS's Deployment.
    pub dns: Option<Value>,
    pub daemon_sets: Vec<Value>,
    /// The control planes' static pods.
    pub components: Vec<Value>,
    /// kube-proxy's configuration.
    pub kube_proxy: Option<Value>,
    /// Credentials that a killed run left.
    pub has_leftovers: bool,
}

impl ClusterState {
    pub fn dns_is_ready(&self) -> bool {
        self.dns
            .as_ref()
            .is_none_or(|dns| objects::has_ready_replica(dns) && objects::has_rolled_out(dns))
    }

    /// Whether CoreDNS has another Corefile, or was cut off from starting pods for this one.
    pub fn needs_corefile(&self, wanted: &str) -> bool {
        let (Some(found), Some(dns)) = (&self.corefile, &self.dns) else {
            return false;
        };
        let in_use = &dns["spec"]["template"]["metadata"]["annotations"][corefile::IN_USE];
        found != wanted || (self.record.is_some() && *in_use != corefile::digest(wanted))
    }

    /// The version that kubeadm last created or upgraded it with.
    pub fn version(&self) -> Option<Version> {
        objects::version(self.config["kubernetesVersion"].as_str()?)
    }

    /// Each node that runs this component of the control plane, with its version.
    pub fn versions_of(&self, component: &str) -> Vec<(&str, Version)> {
        let pods = self
            .components
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["component"] == component)
            .map(|pod| &pod["spec"]);
        pods.filter_map(|spec| {
            Some((
                spec["nodeName"].as_str()?,
                objects::version(spec["containers"][0]["image"].as_str()?)?,
            ))
        })
        .collect()
    }

    pub fn node(&self, name: &str) -> Option<&KubeNode> {
        self.nodes.iter().find(|node| node.metadata.name == name)
    }
}

/// Whether kubeadm's files on a host are only those of a start that kbundle made and did not finish.
/// A receipt alone does not show that: someone may have gone on by hand.
pub fn has_only_started(host: &Observed) -> bool {
    let files = &host.facts.kubernetes;
    let started = host
        .facts
        .receipt
        .membership
        .as_ref()
        .filter(|it| it.stage == Stage::Started);
    started.is_some_and(|it| {
        !files.kubelet_config || (it.entry == Entry::WorkerJoin && files.api_server.is_none())
    })
}

/// The CA of the cluster that a host is in, or is far enough into that it must go on.
pub fn ca_of(host: &Observed) -> Option<&str> {
    host.facts
        .kubernetes
        .ca
        .as_deref()
        .filter(|_| !has_only_started(host))
}

/// Compares the first certificates: kubeadm gives joining nodes an intermediate CA without its chain.
pub fn same_ca(one: &str, other: &str) -> bool {
    let first = |pem: &str| {
        let body = pem.split("-----").nth(2).unwrap_or(pem);
        body.split_whitespace().collect::<String>()
    };
    first(one) == first(other)
}

/// The control planes that can speak for the cluster.
pub fn voices(fleet: &Fleet) -> Vec<usize> {
    let speaks = |host: &Observed| {
        let finished = host
            .facts
            .receipt
            .membership
            .as_ref()
            .is_none_or(|it| it.stage == Stage::Done);
        host.host.role == Role::ControlPlane
            && finished
            && ca_of(host).is_some()
            && host.facts.kubernetes.api_server.is_some()
    };
    (0..fleet.hosts.len())
        .filter(|&index| speaks(&fleet.hosts[index]))
        .collect()
}

/// `None` when no control plane is part of a cluster.
pub async fn read(
    fleet: &Fleet<'_>,
    api: &Api<'_>,
    operator: &Operator,
) -> Result<Option<ClusterState>, Problem> {
    let Some((first, ca)) = api.host().and_then(|host| Some((host, ca_of(host)?))) else {
        return Ok(None);
    };
    // Requests move on from one control plane to the next, and must never cross into another cluster.
    let voices = voices(fleet).into_iter().map(|index| &fleet.hosts[index]);
    let strangers: Vec<_> = voices
        .filter(|host| ca_of(host).is_some_and(|other| !same_ca(ca, other)))
        .collect();
    if !strangers.is_empty() {
        let cause = format!(
            "it is a control plane of another cluster than {} is",
            first.host.label()
        );
        let problem = Problem::new(
            "other-cluster",
            cause,
            "give each cluster an inventory of its own",
        );
        return Err(strangers
            .iter()
            .fold(problem, |problem, host| problem.on(host.host.label())));
    }
    if api.wait_until_ready(Duration::ZERO).await.is_err() {
        operator.show(Event::Note(&format!(
            "No API server is ready: waiting up to {} seconds",
            PATIENCE.as_secs()
        )));
        if let Err(error) = api.wait_until_ready(PATIENCE).await {
            let prefixes = vec!["etcd".to_owned(), "kube-apiserver".to_owned()];
            let logs = match api.agent() {
                Ok(agent) => agent.call(PodLogs { prefixes }).await.unwrap_or_default(),
                Err(_) => String::new(),
            };
            let remedy = match format!("{error:#}") {
                cause if cause.contains("answered 401") || cause.contains("xpired") => {
                    "check the control planes' clocks, and run `kbundle certs`: its --renew also renews certificates that have expired"
                }
                _ => {
                    "more than half of the control planes must run: bring them up, and see `systemctl status containerd kubelet` on each"
                }
            };
            return Err(Problem::new(
                "api",
                format!("the cluster exists, but {error:#}\n{logs}"),
                remedy,
            ));
        }
    }
    let unreadable = |error| {
        Problem::new(
            "api",
            error,
            "kbundle works with clusters that kubeadm 1.31 or later set up",
        )
    };
    state(api).await.map(Some).map_err(unreadable)
}

async fn state(api: &Api<'_>) -> Result<ClusterState> {
    let config_map = async |name: &str| {
        api.find::<ConfigMap>(&format!("{SYSTEM_CONFIG_MAPS}/{name}"))
            .await
    };
    let (config, info, record, coredns, dns, nodes, daemon_sets, tokens, components, kube_proxy) =
        futures_util::try_join!(
            config_map("kubeadm-config"),
            api.get::<ConfigMap>("/api/v1/namespaces/kube-public/configmaps/cluster-info"),
            config_map(RECORD),
            config_map("coredns"),
            api.find::<Value>(COREDNS),
            nodes(api),
            api.get::<List<Value>>("/apis/apps/v1/daemonsets"),
            tokens(api),
            api.get::<List<Value>>(COMPONENT_PODS),
            config_map("kube-proxy")
        )?;
    let yaml = |map: Option<&ConfigMap>, key: &str| {
        let text = map
            .and_then(|map| map.data.get(key))
            .with_context(|| format!("the cluster holds no {key}"))?;
        yaml_serde::from_str::<Value>(text).with_context(|| format!("reading the cluster's {key}"))
    };
    let config = yaml(config.as_ref(), "ClusterConfiguration")?;
    let server = yaml(Some(&info), "kubeconfig")?["clusters"][0]["cluster"]["server"]
        .as_str()
        .map(str::to_owned);
    let record = record.map(|map| {
        let kept: Kept<Value> = serde_json::from_value(yaml(Some(&map), "record")?)?;
        anyhow::ensure!(
            kept.format == Kept::<Record>::FORMAT,
            "a newer kbundle manages this cluster: use that one"
        );
        serde_json::from_value(kept.content).context("reading the ConfigMap kube-system/kbundle")
    });
    Ok(ClusterState {
        ca: api
            .host()
            .and_then(ca_of)
            .context("no control plane has the cluster's CA")?
            .to_owned(),
        server: server.context("the cluster's cluster-info names no server")?,
        record: record.transpose()?,
        etcd: if config["etcd"]["external"].is_null() {
            Some(etcd::members(api).await?)
        } else {
            None
        },
        config,
        nodes,
        corefile: coredns.and_then(|mut map| map.data.remove("Corefile")),
        dns,
        daemon_sets: daemon_sets.items,
        components: components.items,
        kube_proxy: yaml(kube_proxy.as_ref(), "config.conf").ok(),
        has_leftovers: tokens.iter().any(Token::is_ours),
    })
}

pub async fn nodes(api: &Api<'_>) -> Result<Vec<KubeNode>> {
    Ok(api.get::<List<KubeNode>>(NODES).await?.items)
}

/// When a node's kubelet last said that it lives. A node that has only just joined may not have yet.
pub async fn lease_renewal(api: &Api<'_>, node: &str) -> Result<Value> {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
    Ok(api.find::<Value>(&path).await?.unwrap_or_default()["spec"]["renewTime"].take())
}

/// With its pods, which a node of the same name would otherwise inherit.
pub async fn delete_node(api: &Api<'_>, name: &str) -> Result<()> {
    api.delete(&format!("{NODES}/{name}")).await?;
    let pods = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{name}");
    for pod in api.get::<List<Value>>(&pods).await?.items {
        let [namespace, name] =
            ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap_or_default());
        api.delete(&format!(
            "/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0"
        ))
        .await?;
    }
    Ok(())
}

pub async fn tokens(api: &Api<'_>) -> Result<Vec<Token>> {
    let path = format!("{SYSTEM_SECRETS}?fieldSelector=type%3Dbootstrap.kubernetes.io%2Ftoken");
    Ok(api.get::<List<Token>>(&path).await?.items)
}
