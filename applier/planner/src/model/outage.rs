//! What the hosts' facts say about an API that is down.

use std::collections::BTreeSet;

use kbundle_manifests::{Check, inventory::API_PORT};
use kbundle_protocol::{ResolverFile, paths};

use super::ObservedHost;
use crate::{Problem, kube::ETCD_PORT};

/// Why a host that has joined starts no pod, if no waiting would change that.
pub fn stuck(host: &ObservedHost) -> Option<Problem> {
    let facts = Some(&host.facts).filter(|_| host.has_joined())?;
    let has_own_runtime = host.has_own_file(paths::CONTAINERD_UNIT);
    let among = |units: &BTreeSet<String>| {
        let matters = |name: &&str| has_own_runtime || *name == "kubelet";
        let mut names = ["containerd", "kubelet"].into_iter().filter(matters);
        names.find(|name| units.contains(&format!("{name}.service")))
    };
    let stopped = among(&facts.stopped_units);
    // A run first mends what an unfinished change has left.
    let failing = among(&facts.failing_units).filter(|_| facts.receipt.unfinished.is_empty());
    let (cause, remedy) = match (stopped, failing, &facts.resolver.in_use) {
        (Some(name), ..) => (
            format!("{name} is stopped"),
            format!("run there:\nsystemctl enable --now {name}"),
        ),
        (_, Some(name), _) => (
            format!("{name} keeps failing"),
            format!("see `journalctl -u {name}` there, and what has changed on that host"),
        ),
        (.., Some((path, ResolverFile::Missing))) => (
            format!(
                "the kubelet starts no pod without {}, which it takes name servers from",
                path.display()
            ),
            match path.to_str()? {
                "/etc/resolv.conf" => "write that file again; it may be empty".to_owned(),
                paths::POD_RESOLVER => "run there:\nsystemctl restart kbundle-upkeep".to_owned(),
                _ => format!(
                    "run this there, and then `kbundle apply`:\nmkdir -p {} && ln -s /etc/resolv.conf {}",
                    path.parent()?.display(),
                    path.display()
                ),
            },
        ),
        _ => return None,
    };
    Some(Problem::new(Check::Kubelet, cause, remedy))
}

fn listens(host: &ObservedHost, port: u16) -> bool {
    host.facts.listening_ports.contains(&port)
}

fn api_port(host: &ObservedHost) -> u16 {
    host.facts
        .kubernetes
        .api_server
        .map_or(API_PORT, |it| it.port())
}

/// Whether so many of the `listed` control planes are stuck that the API cannot return by itself.
pub fn is_lasting(control_planes: &[&ObservedHost], listed: usize) -> bool {
    let stuck = || control_planes.iter().filter(|it| stuck(it).is_some());
    let lost_votes = stuck()
        .filter(|it| it.facts.etcd.is_some() && !listens(it, ETCD_PORT))
        .count();
    2 * lost_votes >= listed || stuck().filter(|it| !listens(it, api_port(it))).count() == listed
}

/// A control plane's state, in a line.
pub fn describe(host: &ObservedHost) -> String {
    let parts = [
        ("the kubelet", host.kubelet_runs()),
        (
            "etcd",
            host.facts.etcd.is_none() || listens(host, ETCD_PORT),
        ),
        ("the API server", listens(host, api_port(host))),
    ];
    let down = Vec::from_iter(parts.iter().filter(|it| !it.1).map(|it| it.0));
    match stuck(host) {
        Some(problem) => problem.cause,
        None if down.is_empty() => "its programs run".to_owned(),
        None => format!("not running: {}", down.join(", ")),
    }
}
