//! Rules for the site's firewalld and fapolicyd, in files of their own. Neither is ever turned off.

use std::path::Path;

use ipnet::IpNet;
use kbundle_manifests::{Check, inventory::API_PORT};
use kbundle_protocol::{HEADER, HostFile, Part, PartKind, Run, Service, paths};

use crate::{
    kube::{ETCD_PORT, etcd::PEER_PORT},
    model::{DesiredState, KUBELET_PORT, Node},
};

pub const FIREWALLD: &str = "firewalld.service";
pub const FAPOLICYD: &str = "fapolicyd.service";
const NODE_PORTS: &str = "30000-32767";

/// A member without the file works by the site's own rules, and a waiver says that a new host will.
fn is_due(node: &Node, unit: &str, check: Check, file: &str) -> bool {
    let wants = node.facts().active_units.contains(unit) && !node.waives(check);
    node.has_or_joins_with(file, wants)
}

pub fn opens_firewall(node: &Node) -> bool {
    is_due(
        node,
        FIREWALLD,
        Check::Firewalld,
        paths::FIREWALLD_POLICIES[0],
    )
}

/// Each port or range, with its protocol.
fn ports(node: &Node) -> Vec<(String, &'static str)> {
    let mut ports = vec![(KUBELET_PORT.to_string(), "tcp")];
    if node.is_control_plane() {
        ports.extend([
            (API_PORT.to_string(), "tcp"),
            (format!("{ETCD_PORT}-{PEER_PORT}"), "tcp"),
        ]);
    }
    ports.extend(["tcp", "udp"].map(|protocol| (NODE_PORTS.to_owned(), protocol)));
    ports
}

/// Policies leave the site's zones as they are.
pub fn firewalld(desired: &DesiredState, node: &Node) -> Option<Part> {
    let accept = |side: &str| {
        let rule = |range: &IpNet| {
            let family = if range.addr().is_ipv6() {
                "ipv6"
            } else {
                "ipv4"
            };
            format!("  <rule family=\"{family}\"><{side} address=\"{range}\"/><accept/></rule>\n")
        };
        desired
            .settings
            .pod_cidrs
            .iter()
            .map(rule)
            .collect::<String>()
    };
    let policy = |egress: &str, rules: String| {
        let header = HEADER.trim_start_matches('#').trim();
        format!(
            "<policy target=\"CONTINUE\">\n  <description>{header}</description>\n  <ingress-zone name=\"ANY\"/>\n  <egress-zone name=\"{egress}\"/>\n{rules}</policy>\n"
        )
    };
    let open: String = ports(node)
        .iter()
        .map(|(port, protocol)| format!("  <port port=\"{port}\" protocol=\"{protocol}\"/>\n"))
        .collect();
    // Other nodes reach pods from their own addresses. The default network's own filter keeps strangers out.
    let to_pods = desired
        .settings
        .has_default_network()
        .then(|| accept("destination"));
    let [own, pods] = paths::FIREWALLD_POLICIES;
    let files = vec![
        HostFile::public(own, policy("HOST", open + &accept("source"))),
        HostFile::public(
            pods,
            policy("ANY", accept("source") + &to_pods.unwrap_or_default()),
        ),
    ];
    opens_firewall(node).then(|| part(PartKind::Firewalld, FIREWALLD, files))
}

fn directories<'a>(node: &'a Node) -> [&'a Path; 4] {
    [
        paths::PROGRAMS.as_ref(),
        &node.runtime.cni_plugins,
        &node.runtime.root,
        "/run/containerd".as_ref(),
    ]
}

pub fn fapolicyd(node: &Node) -> Option<Part> {
    let rules = directories(node).map(|it| format!("allow perm=any all : dir={}/\n", it.display()));
    // runc starts a copy of itself that fapolicyd does not see. If that needs libraries, it passes for a misuse of ld.so.
    let libraries =
        "allow perm=any uid=0 : trust=1\nallow perm=open uid=0 : path=/etc/ld.so.cache\n";
    let file = HostFile::public(
        paths::FAPOLICYD_RULES,
        format!("{HEADER}{}{libraries}", rules.concat()),
    );
    is_due(node, FAPOLICYD, Check::Fapolicyd, paths::FAPOLICYD_RULES)
        .then(|| part(PartKind::Fapolicyd, FAPOLICYD, vec![file]))
}

fn part(kind: PartKind, unit: &str, files: Vec<HostFile>) -> Part {
    let service = Service {
        unit: unit.to_owned(),
        run: Run::Sites,
    };
    Part {
        kind,
        files,
        service: Some(service),
    }
}

/// What the operator consents to, in words.
pub fn effects(desired: &DesiredState, node: &Node, kind: PartKind) -> Vec<String> {
    let (allowed, restart, check) = if kind == PartKind::Firewalld {
        let ports = Vec::from_iter(
            ports(node)
                .iter()
                .map(|(port, protocol)| format!("{port}/{protocol}")),
        );
        let pods = super::files::joined(&desired.settings.pod_cidrs);
        (
            format!(
                "open {} to every zone, and let the traffic of pods ({pods}) pass",
                ports.join(", ")
            ),
            "reload firewalld, which forgets rules that are not permanent",
            Check::Firewalld,
        )
    } else {
        let places = directories(node).map(|it| it.display().to_string());
        (
            format!(
                "allow the programs in {}, and let root use trusted libraries",
                places.join(", ")
            ),
            "restart fapolicyd",
            Check::Fapolicyd,
        )
    };
    vec![
        allowed,
        restart.to_owned(),
        format!("(to add the rules yourself: --skip-check {check})"),
    ]
}
