//! Reads a cluster's state, once an API server is ready.

use std::time::Duration;

use anyhow::{Context, Result};
use kbundle_protocol::{Kept, PodLogs};
use serde_json::Value;

use super::{
    COREDNS, ClusterState, RECORD, Record, SYSTEM_CONFIG_MAPS,
    api::Api,
    ca_of, etcd, nodes,
    objects::{ConfigMap, List, Token},
    same_ca, tokens, voices,
};
use crate::{Event, Operator, Problem, fleet::Fleet};

const COMPONENT_PODS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=tier%3Dcontrol-plane";

/// How long control planes get to come back, as they do after a power cut.
const PATIENCE: Duration = Duration::from_secs(90);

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
