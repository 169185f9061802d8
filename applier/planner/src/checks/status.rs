//! What `status` finds wrong with services, etcd, the VIP and Nodes.

use anyhow::Result;
use kbundle_manifests::Check;
use kbundle_protocol::{API_COMPONENTS, CertificateUse, Unfinished};

use crate::{
    Problem,
    diff::change::API_SERVER,
    kube::{
        ClusterState,
        etcd::{NO_SPACE, RELIEVE},
        objects::KubeNode,
    },
    model::{HostHealth, ObservedHost, membership, outage},
};

const APPLY: &str = "run `kbundle apply`";

/// A member of etcd has answered that it is not healthy.
#[derive(Debug, thiserror::Error)]
#[error("etcd is not healthy: {reason}")]
pub struct UnhealthyEtcd {
    pub reason: String,
}

/// `quorum` says in words what one takes. `api_failure` is why the host's own API server is not ready.
pub fn of_host(
    quorum: &str,
    health: &HostHealth,
    api_failure: Option<String>,
    etcd: Option<&Result<()>>,
) -> Vec<Problem> {
    if !health.host.has_joined() {
        let problem = match health.host.config.managed {
            true => Problem::new(
                Check::NotJoined,
                "it has not joined the cluster, or not to the end",
                APPLY,
            ),
            false => Problem::new(
                Check::NotJoined,
                "it is in no cluster",
                "check its address in the inventory",
            ),
        };
        return vec![problem.on(&health.name)];
    }
    // What follows from an expired certificate needs no remedy of its own.
    let unless_expired = |purpose, remedy| match health
        .certificates
        .iter()
        .any(|it| it.purpose == purpose && it.has_lapsed())
    {
        true => "renew the certificates first",
        false => remedy,
    };
    let unfinished = &health.host.facts.receipt.unfinished;
    let for_control_plane = |remedy| {
        let remedy = match unfinished.contains(&Unfinished::Settings) {
            true => "its settings are being changed; if that run was cut off, run `kbundle apply`",
            false => remedy,
        };
        unless_expired(CertificateUse::ControlPlane, remedy)
    };
    let regain = format!(
        "{quorum}: see `systemctl status containerd kubelet` and /var/log/pods there, or run `kbundle support`"
    );
    let control_plane = for_control_plane(regain.as_str());
    if let Some(moved) = membership::changed_address(health.host) {
        return vec![moved.on(&health.name)];
    } else if let Some(lost) = membership::lost_data(health.host) {
        return vec![lost];
    }
    let mut found = Vec::new();
    if !health.host.kubelet_runs() {
        let remedy = unless_expired(
            CertificateUse::KubeletClient,
            "see `journalctl -u kubelet` there; `kbundle apply` starts it",
        );
        found.push(Problem::new(
            Check::Kubelet,
            "the kubelet does not run",
            remedy,
        ));
    } else {
        found.extend(outage::stuck(health.host));
    }
    if let Some(Err(error)) = etcd {
        let is_full = error
            .downcast_ref()
            .is_some_and(|it: &UnhealthyEtcd| it.reason.contains(NO_SPACE));
        let remedy = if is_full { RELIEVE } else { control_plane };
        found.push(Problem::new(Check::Etcd, error, remedy));
    }
    let stopped: Vec<_> = API_COMPONENTS
        .into_iter()
        .filter(|name| !health.vitals.components.contains(*name))
        .collect();
    if health.is_control_plane() && !stopped.is_empty() {
        let remedy = for_control_plane("see /etc/kubernetes/manifests and /var/log/pods there");
        found.push(Problem::new(
            Check::Components,
            format!("not running: {}", stopped.join(", ")),
            remedy,
        ));
    }
    if let Some(cause) = api_failure.filter(|_| !stopped.contains(&API_SERVER)) {
        found.push(Problem::new(
            Check::Api,
            format!("the API server is not ready: {cause}"),
            control_plane,
        ));
    }
    match &health.vitals.vip {
        Some(Err(error)) => found.push(Problem::new(
            Check::Vip,
            error,
            "see `systemctl status kbundle-vip` there",
        )),
        Some(Ok(backends)) => {
            let unused: Vec<_> = backends
                .iter()
                .filter(|(_, used)| !**used)
                .map(|(server, _)| server.to_string())
                .collect();
            let remedy = "bring those API servers up; if they are, see `systemctl status kbundle-vip` and the firewall";
            let cause = format!("its VIP sends nothing to {}", unused.join(", "));
            found.extend((!unused.is_empty()).then(|| Problem::new(Check::Vip, cause, remedy)));
        }
        None => {}
    }
    found
        .into_iter()
        .map(|problem| problem.on(&health.name))
        .collect()
}

pub fn registration(health: &HostHealth, object: Option<&KubeNode>) -> Option<Problem> {
    let problem = || {
        Problem::new(
            Check::Node,
            "the cluster has no Node of its name",
            "restart its kubelet, which registers it again",
        )
    };
    (health.host.has_joined() && object.is_none()).then(|| problem().on(&health.name))
}

pub fn stale_dns(health: &HostHealth, cluster: &ClusterState) -> Option<Problem> {
    let forwards = cluster.corefile.as_ref()?.contains("/etc/resolv.conf");
    let cause = "its name servers have changed, and CoreDNS there still asks the former ones";
    let remedy = "run `kubectl -n kube-system rollout restart deployment coredns`";
    (forwards && health.vitals.dns_is_stale)
        .then(|| Problem::new(Check::Dns, cause, remedy).on(&health.name))
}

/// A cluster that was created without name servers has a Corefile that forwards nothing.
pub fn unused_name_servers(hosts: &[ObservedHost], cluster: &ClusterState) -> Option<Problem> {
    let had_none = cluster.record.as_ref()?.name_servers.is_empty();
    let mut members = hosts.iter().filter(|it| it.has_joined());
    let server = members.find_map(|it| it.facts.resolver.servers.first())?;
    (had_none && !cluster.corefile.as_ref()?.contains("forward ")).then(|| {
        Problem::new(
            Check::Dns,
            format!("the hosts now have the name server {server}, but CoreDNS forwards nothing, so pods cannot resolve the site's names"),
            "add the line `forward . /etc/resolv.conf` with `kubectl -n kube-system edit configmap coredns`, and restart CoreDNS; or set `corefile` under [cluster]",
        )
    })
}

pub fn unlisted(object: &KubeNode) -> Problem {
    let remedy = "list it under that `name`, with managed = false if kbundle must leave it alone, or take it out with `kbundle remove`";
    Problem::new(
        Check::NotListed,
        "the cluster has this Node, and the inventory does not",
        remedy,
    )
    .on(&object.name)
}

pub fn of_cluster(cluster: &ClusterState) -> Vec<Problem> {
    let mut found = Vec::new();
    if cluster.record.as_ref().is_some_and(|it| it.rotating) {
        let cause = "a rotation of the key for Secrets is unfinished, so some may have an earlier key or none";
        found.push(Problem::new(
            Check::Encryption,
            cause,
            "unless it is under way, run `kbundle rotate secrets-key`",
        ));
    }
    if !cluster.dns_is_ready() && !cluster.dns_servers.is_empty() {
        let remedy = "see `kubectl -n kube-system describe pods -l k8s-app=kube-dns`";
        found.push(Problem::new(
            Check::Dns,
            "CoreDNS has not finished a change",
            remedy,
        ));
    }
    found
}

/// A change that a run began on this member and did not end. The node may work all the same.
pub fn unfinished(health: &HostHealth, object: Option<&KubeNode>) -> Option<Problem> {
    let cause = if object.is_some_and(KubeNode::is_held) {
        "kbundle has cordoned it, and not let pods return"
    } else if health.host.has_joined()
        && health
            .host
            .facts
            .receipt
            .unfinished
            .iter()
            .any(|it| !matches!(it, Unfinished::Rejoin | Unfinished::Address))
    {
        "a change to it is unfinished"
    } else {
        return None;
    };
    let remedy =
        "unless a run is under way, repeat the one that was cut off, or run `kbundle apply`";
    Some(Problem::new(Check::Unfinished, cause, remedy).on(&health.name))
}
