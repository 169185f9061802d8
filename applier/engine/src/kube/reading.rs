//! Reads a cluster's state, once an API server is ready.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Pod},
};
use kbundle_manifests::{Check, inventory::Role};
use kbundle_planner::{
    Problem,
    kube::{ApiEndpoint, ClusterState, Loaded, Record, kube_proxy, objects::Token},
    model::{
        ObservedHost,
        membership::{self, ca_of, endpoints},
        outage,
    },
};
use kbundle_protocol::{AgentError, ErrorKind, Stored};
use serde_json::Value;

use super::{
    admission,
    api::{Api, ApiError},
    dns, etcd, node_access, path, quorum,
    requests::{self, LOADED, RECORD, config_map, entry, nodes, tokens},
};
use crate::{
    fleet::Fleet,
    operator::{Event, Operator},
};

/// How long control planes get to come back, as they do after a power cut.
const PATIENCE: Duration = Duration::from_secs(90);
const RENEW: &str = "check the control planes' clocks, and run `kbundle certs`: its --renew also renews certificates that have expired";

/// Reads the cluster's state. `None` when no control plane is part of a cluster.
pub async fn read(
    fleet: &Fleet<'_>,
    api: &Api<'_>,
    operator: &Operator,
) -> Result<Option<ClusterState>, Problem> {
    let Some(ca) = api.host().and_then(ca_of) else {
        return Ok(None);
    };
    let moved =
        |host: &ObservedHost| Some(membership::changed_address(host)?.on(host.config.label()));
    // Nothing would answer there.
    let is_gone = |host: &&ObservedHost| {
        host.facts
            .kubernetes
            .api_server
            .is_some_and(|it| !host.has_address(it.ip()))
    };
    if let Some(problem) = api.host().filter(is_gone).and_then(moved) {
        return Err(problem);
    }
    if api.wait_until_ready(Duration::ZERO).await.is_err() {
        if let Some(problem) = fleet
            .hosts
            .iter()
            .filter(|it| it.is_control_plane())
            .find_map(moved)
        {
            return Err(problem);
        }
        let mut asked = endpoints(&fleet.hosts)
            .into_iter()
            .map(|index| &fleet.hosts[index]);
        if let Some(lost) = asked
            .find_map(membership::lost_data)
            .filter(|_| endpoints(&fleet.hosts).len() < 3)
        {
            return Err(lost);
        }
        if let Some(problem) = lasting_outage(fleet) {
            return Err(problem);
        }
        if let Some(error) = expired_everywhere(fleet).await {
            let cause = format!("the cluster exists, but {error:#}");
            return Err(Problem::new(Check::Api, cause, RENEW));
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
            let remedy = if has_expired(&error) {
                RENEW
            } else {
                &format!("{}: {}", quorum::needed(fleet), quorum::REGAIN)
            };
            return Err(Problem::new(
                Check::Api,
                format!(
                    "the cluster exists, but {error:#}{}\n{logs}",
                    findings(fleet)
                ),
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

fn has_expired(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|it: &ApiError| it.status == 401)
        || error
            .downcast_ref()
            .is_some_and(|it: &AgentError| it.kind == ErrorKind::CertificateExpired)
}

/// One control plane's error, if each fails on a certificate.
async fn expired_everywhere(fleet: &Fleet<'_>) -> Option<anyhow::Error> {
    let mut last = None;
    for host in endpoints(&fleet.hosts) {
        let address = fleet.hosts[host].facts.kubernetes.api_server?;
        let error = Api::check_ready(fleet, ApiEndpoint { host, address })
            .await
            .err()?;
        last = Some(Some(error).filter(has_expired)?);
    }
    last
}

fn control_planes<'a>(fleet: &'a Fleet) -> Vec<&'a ObservedHost> {
    fleet
        .hosts
        .iter()
        .filter(|it| it.is_control_plane() && it.has_joined())
        .collect()
}

/// A line for each control plane.
fn findings(fleet: &Fleet) -> String {
    let found = control_planes(fleet)
        .into_iter()
        .map(|it| format!("\n{}: {}", it.config.label(), outage::describe(it)));
    let absent = fleet
        .absent
        .iter()
        .filter(|it| it.host.role == Role::ControlPlane);
    found
        .chain(absent.map(|it| format!("\n{}: it was not reached", it.host.label())))
        .collect()
}

fn lasting_outage(fleet: &Fleet) -> Option<Problem> {
    let control_planes = control_planes(fleet);
    let (host, first) = control_planes
        .iter()
        .find_map(|it| Some((it, outage::stuck(it)?)))?;
    let cause = format!(
        "the cluster exists, but {}{}",
        quorum::needed(fleet),
        findings(fleet)
    );
    outage::is_lasting(&control_planes, quorum::listed(fleet))
        .then(|| Problem::new(Check::Api, cause, first.remedy).on(host.config.label()))
}

pub async fn state(api: &Api<'_>, ca: &str) -> Result<ClusterState> {
    let read = async |name: &str, key| entry(api, &config_map(name), key).await;
    let cluster_info = path::within::<ConfigMap>("kube-public").named("cluster-info");
    let (coredns, daemon_sets, components) = (
        requests::coredns(),
        path::all::<DaemonSet>(),
        path::system::<Pod>().labels("tier=control-plane"),
    );
    let record = config_map(RECORD);
    let maps = async {
        futures_util::try_join!(
            read("kubeadm-config", "ClusterConfiguration"),
            entry(api, &cluster_info, "kubeconfig"),
            api.find::<ConfigMap>(&record),
            read("coredns", "Corefile"),
            read("kube-proxy", "config.conf"),
            read(LOADED, "images")
        )
    };
    let (
        (config, info, record, corefile, proxy, loaded),
        dns,
        dns_servers,
        dns_has_budget,
        shares_nodes,
        policies,
        nodes,
        daemon_sets,
        tokens,
        components,
    ) = futures_util::try_join!(
        maps,
        api.find::<Value>(&coredns),
        dns::servers(api),
        dns::has_budget(api),
        node_access::is_granted(api),
        admission::names(api),
        nodes(api),
        api.list::<Value>(&daemon_sets),
        tokens(api),
        api.list::<Value>(&components)
    )?;
    let former = daemon_sets.iter().find_map(kube_proxy::former);
    let proxy = proxy.map(|live| former.map_or(live, |it| it.config));
    let yaml = |text: Option<String>, key: &str| {
        let text = &text.with_context(|| format!("the cluster holds no {key}"))?;
        kbundle_manifests::yaml::value(text).with_context(|| format!("reading the cluster's {key}"))
    };
    let config = yaml(config, "ClusterConfiguration")?;
    let server = yaml(info, "kubeconfig")?["clusters"][0]["cluster"]["server"]
        .as_str()
        .map(str::to_owned);
    let record = record.map(|map| {
        let json = map
            .data
            .unwrap_or_default()
            .remove("record")
            .unwrap_or_default();
        Record::parse(json.as_bytes()).context("reading the ConfigMap kube-system/kbundle")
    });
    let (mut members, mut etcd_is_full) = (None, false);
    if config["etcd"]["external"].is_null() {
        (members, etcd_is_full) = futures_util::try_join!(etcd::members(api), etcd::is_full(api))
            .map(|(members, is_full)| (Some(members), is_full))?;
    }
    Ok(ClusterState {
        ca: ca.to_owned(),
        server: server.context("the cluster's cluster-info names no server")?,
        record: record.transpose()?,
        loaded: loaded
            .map(|json| Loaded::parse(json.as_bytes()))
            .transpose()
            .with_context(|| format!("reading the ConfigMap kube-system/{LOADED}"))?
            .unwrap_or_default(),
        etcd: members,
        etcd_is_full,
        config,
        nodes,
        corefile,
        dns,
        dns_servers,
        dns_has_budget,
        shares_nodes,
        policies,
        daemon_sets,
        components,
        kube_proxy: yaml(proxy, "config.conf").ok(),
        has_leftovers: tokens.iter().any(Token::is_ours),
    })
}
