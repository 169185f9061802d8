//! Reads a cluster's state, once an API server is ready.

use std::time::Duration;

use anyhow::{Context, Result};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    kube::{
        ClusterState, Record, kube_proxy,
        objects::{ConfigMap, List, Token},
    },
    model::membership::{self, ca_of, endpoints},
};
use kbundle_protocol::{AgentError, ErrorKind, Stored};
use serde_json::Value;

use super::{
    admission,
    api::{Api, ApiError},
    dns, etcd,
    requests::{COREDNS, RECORD, SYSTEM_CONFIG_MAPS, nodes, tokens},
};
use crate::{
    fleet::Fleet,
    operator::{Event, Operator},
};

const COMPONENT_PODS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=tier%3Dcontrol-plane";

/// How long control planes get to come back, as they do after a power cut.
const PATIENCE: Duration = Duration::from_secs(90);

/// Reads the cluster's state. `None` when no control plane is part of a cluster.
pub async fn read(
    fleet: &Fleet<'_>,
    api: &Api<'_>,
    operator: &Operator,
) -> Result<Option<ClusterState>, Problem> {
    let Some(ca) = api.host().and_then(ca_of) else {
        return Ok(None);
    };
    if api.wait_until_ready(Duration::ZERO).await.is_err() {
        let mut asked = endpoints(&fleet.hosts)
            .into_iter()
            .map(|index| &fleet.hosts[index]);
        if let Some(lost) = asked
            .find_map(membership::lost_data)
            .filter(|_| endpoints(&fleet.hosts).len() < 3)
        {
            return Err(lost);
        }
        operator.show(Event::Note(&format!(
            "No API server is ready: waiting up to {} seconds",
            PATIENCE.as_secs()
        )));
        if let Err(error) = api.wait_until_ready(PATIENCE).await {
            let logs = match api.agent() {
                Ok(agent) => agent.pod_logs(&["etcd", "kube-apiserver"]).await,
                Err(_) => String::new(),
            };
            let has_expired = error
                .downcast_ref()
                .is_some_and(|it: &ApiError| it.status == 401)
                || error
                    .downcast_ref()
                    .is_some_and(|it: &AgentError| it.kind == ErrorKind::CertificateExpired);
            let remedy = if has_expired {
                "check the control planes' clocks, and run `kbundle certs`: its --renew also renews certificates that have expired"
            } else {
                "more than half of the control planes must run: bring them up, and see `systemctl status containerd kubelet` on each; \
                 if their data is lost, run `kbundle restore`, or end the cluster with `kbundle reset`"
            };
            return Err(Problem::new(
                Check::Api,
                format!("the cluster exists, but {error:#}\n{logs}"),
                remedy,
            ));
        }
    }
    let unreadable = |error| {
        Problem::new(
            Check::Api,
            error,
            "kbundle works with clusters that kubeadm 1.31 or later set up",
        )
    };
    state(api, ca).await.map(Some).map_err(unreadable)
}

pub async fn state(api: &Api<'_>, ca: &str) -> Result<ClusterState> {
    let config_map = async |name: &str| {
        api.find::<ConfigMap>(&format!("{SYSTEM_CONFIG_MAPS}/{name}"))
            .await
    };
    let maps = async {
        futures_util::try_join!(
            config_map("kubeadm-config"),
            api.get::<ConfigMap>("/api/v1/namespaces/kube-public/configmaps/cluster-info"),
            config_map(RECORD),
            config_map("coredns"),
            config_map("kube-proxy")
        )
    };
    let (
        (config, info, record, coredns, mut proxy),
        dns,
        dns_servers,
        dns_has_budget,
        policies,
        nodes,
        daemon_sets,
        tokens,
        components,
    ) = futures_util::try_join!(
        maps,
        api.find::<Value>(COREDNS),
        dns::servers(api),
        dns::has_budget(api),
        admission::names(api),
        nodes(api),
        api.get::<List<Value>>("/apis/apps/v1/daemonsets"),
        tokens(api),
        api.get::<List<Value>>(COMPONENT_PODS)
    )?;
    if let Some((map, former)) = proxy
        .as_mut()
        .zip(daemon_sets.items.iter().find_map(kube_proxy::former))
    {
        map.data.insert("config.conf".to_owned(), former.config);
    }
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
        let json = map.data.get("record").map_or("", String::as_str);
        Record::parse(json.as_bytes()).context("reading the ConfigMap kube-system/kbundle")
    });
    Ok(ClusterState {
        ca: ca.to_owned(),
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
        dns_servers,
        dns_has_budget,
        policies,
        daemon_sets: daemon_sets.items,
        components: components.items,
        kube_proxy: yaml(proxy.as_ref(), "config.conf").ok(),
        has_leftovers: tokens.iter().any(Token::is_ours),
    })
}
