//! One host as a node: its name, its addresses, and where it stands with the cluster.

use std::net::IpAddr;

use kbundle_bundles::Platform;
use kbundle_manifests::inventory::{Host, Inventory, NodeName, Role};
use kbundle_protocol::{AdoptedConfig, Entry, Facts, InterfaceAddress, Stage, Unfinished};

use super::{
    host::{ObservedHost, node_name, settled_name},
    identity, membership,
    runtime::Runtime,
    settings::Settings,
};
use crate::{
    kube::{ClusterState, objects::KubeNode},
    problem::Problem,
};

pub struct Node<'a> {
    /// Its place in the fleet.
    pub index: usize,
    pub host: &'a Host,
    pub facts: &'a Facts,
    pub platform: Platform,
    pub clock: (f64, f64),
    pub selected: bool,
    /// See [`ObservedHost::is_set_aside`].
    pub is_set_aside: bool,
    pub name: NodeName,
    /// One for each of the cluster's families, the primary one first. Never empty.
    pub ips: Vec<IpAddr>,
    pub join_state: JoinState,
    pub runtime: Runtime,
    /// The cluster's Node of this name.
    pub object: Option<&'a KubeNode>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinState {
    Fresh,
    /// kbundle began to bring it in, and was cut off.
    Unfinished(Entry, Stage),
    Member,
}

impl<'a> Node<'a> {
    pub(super) fn new(
        index: usize,
        observed: &'a ObservedHost,
        inventory: &Inventory,
        settings: &Settings,
        cluster: Option<&'a ClusterState>,
        runtime: Runtime,
    ) -> Result<Self, Problem> {
        let ObservedHost { host, facts, .. } = observed;
        let name = node_name(observed, inventory).ok_or_else(|| {
            Problem::new(
                "node-name",
                format!("its hostname {:?} cannot be a node's name", facts.hostname),
                "give it a `name`",
            )
        })?;
        let join_state = join_state(observed, cluster)?;
        let object = cluster.and_then(|cluster| cluster.node(name.as_str()));
        let registered = object
            .filter(|_| join_state == JoinState::Member)
            .map(KubeNode::ips)
            .unwrap_or_default();
        let node = Self {
            index,
            host,
            facts,
            platform: observed.platform,
            clock: observed.clock,
            selected: observed.selected,
            is_set_aside: observed.is_set_aside,
            ips: addresses(observed, &registered, settings)?,
            runtime,
            name,
            join_state,
            object,
        };
        let moved = registered
            .first()
            .filter(|&&address| address != node.ip())
            .map(|address| {
                let cause = format!("it is in the cluster at {address}, not {}", node.ip());
                Problem::new(
                    "fixed-setting",
                    cause,
                    "a node's address cannot change: restore it in the inventory",
                )
            });
        // `adopt` has only now learnt its name.
        match identity::other_node(observed).or(moved.filter(|_| settled_name(facts).is_some())) {
            Some(problem) => Err(problem),
            None => Ok(node),
        }
    }

    pub fn ip(&self) -> IpAddr {
        self.ips[0]
    }

    pub fn is_control_plane(&self) -> bool {
        self.host.role == Role::ControlPlane
    }

    /// Its addresses on the site's networks, without those that an earlier life as a node left.
    pub fn networks(&self) -> impl Iterator<Item = &'a InterfaceAddress> + use<'a> {
        let is_the_clusters =
            |own: &InterfaceAddress| ["cni0", "kube-ipvs0"].contains(&&*own.interface);
        self.facts
            .addresses
            .iter()
            .filter(move |own| is_routable(own.address.addr()) && !is_the_clusters(own))
    }

    /// Whether another host's address is on one of its networks. One that it has too, like Docker's bridge, is not.
    pub fn is_beside(&self, ip: IpAddr) -> bool {
        self.networks().any(|own| own.address.contains(&ip))
            && !self.networks().any(|own| own.address.addr() == ip)
    }

    /// It is unfinished, and past the point from which it could start over.
    pub fn is_prepared(&self) -> bool {
        matches!(self.join_state, JoinState::Unfinished(_, Stage::Prepared))
    }

    /// What it keeps of its former set-up, if it was adopted.
    pub fn adopted_config(&self) -> Option<&'a AdoptedConfig> {
        self.facts.receipt.membership.as_ref()?.adopted.as_ref()
    }

    pub fn is_midway(&self, change: Unfinished) -> bool {
        self.facts.receipt.unfinished.contains(&change)
    }

    /// A member whose kubelet ran, and whose Node was ready, when the run began.
    pub fn worked(&self) -> bool {
        self.join_state == JoinState::Member
            && self.facts.listening_ports.contains(&KUBELET_PORT)
            && self.object.is_some_and(KubeNode::is_ready)
    }

    pub fn waives(&self, check: &str) -> bool {
        self.host.skip_checks.contains(check)
    }
}

fn join_state(
    observed: &ObservedHost,
    cluster: Option<&ClusterState>,
) -> Result<JoinState, Problem> {
    let ObservedHost { host, facts, .. } = observed;
    let membership = facts.receipt.membership.as_ref();
    let ca = membership::ca_of(observed);
    let ours = ca
        .zip(cluster)
        .is_some_and(|(ca, cluster)| membership::same_ca(ca, &cluster.ca));
    // A power cut can leave the file empty.
    let held = facts
        .kubernetes
        .ca
        .as_ref()
        .filter(|ca| !ca.is_empty() && facts.kubernetes.kubelet_config);
    let went_elsewhere =
        held.is_some_and(|ca| cluster.is_none_or(|cluster| !membership::same_ca(ca, &cluster.ca)));
    let membership = membership.filter(|it| {
        it.stage != Stage::Started || (membership::has_only_started(observed) && !went_elsewhere)
    });
    match (membership.map(|it| (it.entry, it.stage)), ca) {
        (Some((entry, Stage::Started)), _) => Ok(JoinState::Unfinished(entry, Stage::Started)),
        // This includes a former member after `kubeadm reset`.
        (_, None) if !facts.kubernetes.kubelet_kubeconfig => Ok(JoinState::Fresh),
        (Some((Entry::Init, Stage::Prepared)), _) if cluster.is_none() => {
            Ok(JoinState::Unfinished(Entry::Init, Stage::Prepared))
        }
        (Some((entry, Stage::Prepared)), _) if ours => {
            Ok(JoinState::Unfinished(entry, Stage::Prepared))
        }
        (Some(_), _) if ours => Ok(JoinState::Member),
        (None, _) if ours && !host.managed => Ok(JoinState::Member),
        (None, _) if ours => Err(Problem::new(
            "not-managed",
            "it is in this cluster, but kbundle did not put it there",
            "take it over with `kbundle adopt`, or set managed = false for it, and kbundle will leave it as it is",
        )),
        (Some(_), Some(_)) if cluster.is_none() && host.role == Role::ControlPlane => {
            Err(Problem::new(
                "no-cluster",
                "it has a cluster's certificates, and no control plane of that cluster serves",
                "list and start the cluster's other control planes, or put this one's /etc/kubernetes/manifests back",
            ))
        }
        _ => {
            let which = membership
                .map(|it| format!(" ({})", it.cluster))
                .unwrap_or_default();
            let remedy = "take it out of the inventory, or list its cluster's control planes; if that cluster is gone, run `kubeadm reset` on the host";
            Err(Problem::new(
                "other-cluster",
                format!("it belongs to another cluster{which}"),
                remedy,
            ))
        }
    }
}

fn is_routable(ip: IpAddr) -> bool {
    !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// For each family: the one given, or registered, or else the one on the interface that SSH arrived by.
fn addresses(
    observed: &ObservedHost,
    registered: &[IpAddr],
    settings: &Settings,
) -> Result<Vec<IpAddr>, Problem> {
    let ObservedHost {
        host,
        facts,
        arrival,
        ..
    } = observed;
    let own: Vec<_> = facts
        .addresses
        .iter()
        .filter(|own| is_routable(own.address.addr()))
        .collect();
    let interface_of = |ip: IpAddr| {
        own.iter()
            .find(|own| own.address.addr() == ip)
            .map(|own| &own.interface)
    };
    let listed = || {
        own.iter()
            .map(|own| format!("{} ({})", own.address.addr(), own.interface))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let problem = |cause: String| {
        Problem::new(
            "node-ip",
            cause,
            format!("set node-ip to one of its addresses: {}", listed()),
        )
    };

    let families = settings.families();
    if let Some(stray) = host.node_ips.iter().find(|&&ip| interface_of(ip).is_none()) {
        return Err(problem(format!("{stray} is not one of its addresses")));
    } else if let Some(unused) = host
        .node_ips
        .iter()
        .find(|ip| !families.contains(&ip.is_ipv6()))
    {
        return Err(problem(format!(
            "the cluster has no range in the family of {unused}"
        )));
    }
    let only = own
        .first()
        .filter(|first| own.iter().all(|other| other.interface == first.interface));
    let hints = [
        arrival.map(|ip| ip.to_canonical()),
        facts.outbound,
        only.map(|only| only.address.addr()),
    ];
    let chosen: Vec<_> = host
        .node_ips
        .iter()
        .chain(registered)
        .copied()
        .chain(hints.into_iter().flatten())
        .collect();
    let interface = chosen.iter().find_map(|&ip| interface_of(ip));
    let on_interface = || {
        own.iter()
            .filter(|own| Some(&own.interface) == interface)
            .map(|own| own.address.addr())
    };
    let of_family = |ipv6: bool| {
        let named = host.node_ips.iter().chain(registered).copied();
        let hinted = chosen
            .iter()
            .copied()
            .filter(|&ip| interface_of(ip).is_some_and(|name| Some(name) == interface));
        let found = named
            .chain(hinted)
            .chain(on_interface())
            .find(|ip| ip.is_ipv6() == ipv6);
        found.ok_or_else(|| {
            problem(format!(
                "it is not clear which IPv{} address the cluster should use",
                if ipv6 { 6 } else { 4 }
            ))
        })
    };
    let ips = families
        .into_iter()
        .map(of_family)
        .collect::<Result<Vec<_>, _>>()?;
    if ips.is_empty() {
        Err(problem("the cluster has no Service range".to_owned()))
    } else {
        Ok(ips)
    }
}

pub const KUBELET_PORT: u16 = 10250;
