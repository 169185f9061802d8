//! One host as a node: its name, its addresses, and where it stands with the cluster.

use std::{collections::BTreeSet, net::IpAddr};

use kbundle_manifests::{
    Check,
    inventory::{API_PORT, Host, Inventory, NodeName, Role},
};
use kbundle_protocol::{
    AdoptedConfig, Entry, Facts, InterfaceAddress, KubernetesFiles, Membership, Stage, Unfinished,
};

use super::{
    host::{HostId, ObservedHost},
    identity,
    intent::Intent,
    membership, ports,
    runtime::Runtime,
    settings::Settings,
};
use crate::{
    kube::{ClusterState, objects::KubeNode},
    problem::Problem,
};

/// A host as a node of the desired cluster.
pub struct Node<'a> {
    pub host: &'a ObservedHost,
    /// Whether the plan is about it.
    pub selected: bool,
    /// Its life as a node is ended first, so it joins as a fresh host does.
    pub rejoins: bool,
    /// The one that it has, or is to get by adoption. `None` for a host that rejoins.
    pub membership: Option<&'a Membership>,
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
        observed: &'a ObservedHost,
        intent: Intent<'a>,
        inventory: &Inventory,
        settings: &Settings,
        cluster: Option<&'a ClusterState>,
        runtime: Runtime,
    ) -> Result<Self, Problem> {
        let (facts, rejoins, adopted) = (
            &observed.facts,
            intent.rejoins(observed, cluster),
            intent.adopts(observed),
        );
        let settled = adopted.or(observed.settled_membership());
        let name = observed.node_name_as(settled, inventory).ok_or_else(|| {
            Problem::new(
                Check::NodeName,
                format!("its hostname {:?} cannot be a node's name", facts.hostname),
                "give it a `name`",
            )
        })?;
        let join_state = match adopted {
            _ if rejoins => JoinState::Fresh,
            Some(_) => JoinState::Member,
            None => join_state(observed, cluster)?,
        };
        let object = cluster.and_then(|cluster| cluster.node(name.as_str()));
        let moves = matches!(intent, Intent::Readdress);
        if let Some(problem) = membership::changed_address(observed).filter(|_| !moves && !rejoins)
        {
            return Err(problem);
        }
        let mut registered = object
            .filter(|_| join_state == JoinState::Member)
            .map(|it| it.internal_ips.clone())
            .unwrap_or_default();
        if moves && !facts.node_ips.is_empty() {
            let former = observed.former_ips();
            registered = Vec::from_iter(
                facts
                    .node_ips
                    .iter()
                    .copied()
                    .filter(|ip| !former.contains(ip)),
            );
        }
        let node = Self {
            host: observed,
            selected: intent.selects(observed),
            rejoins,
            membership: intent.membership(observed, cluster),
            ips: addresses(observed, &registered, settings)?,
            runtime,
            name,
            join_state,
            object,
        };
        let moved = registered
            .first()
            .filter(|&&address| address != node.ip() && !moves)
            .map(|address| {
                let cause = format!("it is in the cluster at {address}, not {}", node.ip());
                Problem::new(
                    Check::FixedSetting,
                    cause,
                    "restore that address in the inventory",
                )
            });
        // `adopt` has only now learnt its name.
        match settled
            .filter(|_| !rejoins)
            .and_then(|joined| identity::other_node(&observed.config, joined).or(moved))
        {
            Some(problem) => Err(problem),
            None => Ok(node),
        }
    }

    pub fn id(&self) -> HostId {
        self.host.id
    }

    pub fn config(&self) -> &'a Host {
        &self.host.config
    }

    pub fn facts(&self) -> &'a Facts {
        &self.host.facts
    }

    /// What kubeadm has left on it, unless that goes before it joins.
    pub fn kubernetes_files(&self) -> Option<&'a KubernetesFiles> {
        (!self.rejoins).then_some(&self.facts().kubernetes)
    }

    /// The ports that are in use, but for those that it gives up before it joins.
    pub fn taken_ports(&self) -> BTreeSet<u16> {
        let ports = self.facts().listening_ports.iter().copied();
        ports
            .filter(|port| !(self.rejoins && ports::is_a_nodes(*port)))
            .collect()
    }

    pub fn ip(&self) -> IpAddr {
        self.ips[0]
    }

    /// Whether kbundle has written this file here, or else the host joins for the first time and `wants` it.
    pub fn has_or_joins_with(&self, file: &str, wants: bool) -> bool {
        let returns = self.rejoins || self.is_midway(Unfinished::Rejoin);
        self.host.has_own_file(file) || (self.join_state != JoinState::Member && !returns && wants)
    }

    pub fn is_control_plane(&self) -> bool {
        self.config().role == Role::ControlPlane
    }

    /// Whether an API server listens on it.
    pub fn serves_api(&self) -> bool {
        let address = self.kubernetes_files().and_then(|it| it.api_server);
        self.taken_ports()
            .contains(&address.map_or(API_PORT, |it| it.port()))
    }

    /// Its addresses on the site's networks, without those that an earlier life as a node left.
    pub fn networks(&self) -> impl Iterator<Item = &'a InterfaceAddress> + use<'a> {
        self.facts()
            .addresses
            .iter()
            .filter(|own| own.is_the_sites())
    }

    pub fn is_beside(&self, ip: IpAddr) -> bool {
        kbundle_protocol::is_beside(&self.facts().addresses, ip)
    }

    /// Whether it is unfinished, and past the point from which it could start over.
    pub fn is_prepared(&self) -> bool {
        matches!(self.join_state, JoinState::Unfinished(_, Stage::Prepared))
    }

    /// What it keeps of its former set-up, if it was adopted.
    pub fn adopted_config(&self) -> Option<&'a AdoptedConfig> {
        self.membership?.adopted.as_ref()
    }

    /// The flags that its kubelet had when it was adopted. A rebuilt receipt takes the inventory's for such, too.
    pub fn inherited_kubelet_flags(&self) -> impl Iterator<Item = &'a String> {
        let is_rebuilt = self
            .membership
            .is_some_and(|it| it.cluster_name().is_none());
        let is_listed = |flag: &str| {
            self.config()
                .kubelet_args
                .keys()
                .any(|it| flag.split('=').next() == Some(&format!("--{it}")))
        };
        let flags = self
            .adopted_config()
            .into_iter()
            .flat_map(|it| &it.kubelet_flags);
        flags.filter(move |flag| !(is_rebuilt && is_listed(flag)))
    }

    /// The membership in a receipt that was rebuilt and not yet confirmed, with only the flags that its kubelet has inherited.
    pub fn rebuilt_membership(&self) -> Option<Membership> {
        let mut membership = self
            .membership
            .filter(|it| it.cluster_name().is_none())?
            .clone();
        if let Some(adopted) = &mut membership.adopted {
            adopted.kubelet_flags = self.inherited_kubelet_flags().cloned().collect();
        }
        Some(membership)
    }

    /// In lower case, once the run has set it.
    pub fn hostname(&self) -> String {
        match self.selected && self.config().set_hostname {
            true => self.name.to_string(),
            false => self.facts().hostname.to_ascii_lowercase(),
        }
    }

    pub fn is_midway(&self, change: Unfinished) -> bool {
        !self.rejoins && self.facts().receipt.unfinished.contains(&change)
    }

    /// Whether its adoption is planned, or was cut off.
    pub fn is_being_adopted(&self) -> bool {
        self.is_midway(Unfinished::Adoption)
            || (self.membership.is_some() && self.facts().receipt.membership.is_none())
    }

    /// A member whose kubelet ran, and whose Node was ready, when the run began.
    pub fn worked(&self) -> bool {
        self.join_state == JoinState::Member
            && self.host.kubelet_runs()
            && self.object.is_some_and(KubeNode::is_ready)
    }

    pub fn waives(&self, check: Check) -> bool {
        self.config().skip_checks.contains(&check)
    }
}

fn join_state(
    observed: &ObservedHost,
    cluster: Option<&ClusterState>,
) -> Result<JoinState, Problem> {
    let ObservedHost {
        config: host,
        facts,
        ..
    } = observed;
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
            // Its certificates and manifests name an address, which etcd must not learn if it is lost.
            let mut address = facts.kubernetes.api_server.iter();
            let has_moved = address.any(|it| !observed.has_address(it.ip()));
            Ok(match has_moved && facts.etcd.is_none() {
                true => JoinState::Unfinished(entry, Stage::Started),
                false => JoinState::Unfinished(entry, Stage::Prepared),
            })
        }
        (Some(_), _) if ours => Ok(JoinState::Member),
        (None, _) if ours && !host.managed => Ok(JoinState::Member),
        (None, _) if ours => Err(Problem::new(
            Check::NotManaged,
            "it is in this cluster, but kbundle did not put it there",
            "take it over with `kbundle adopt`, or set managed = false for it, and kbundle will leave it as it is",
        )),
        (Some(_), Some(_)) if cluster.is_none() && host.role == Role::ControlPlane => {
            Err(Problem::new(
                Check::NoCluster,
                "it has a cluster's certificates, and no control plane of that cluster serves",
                "list and start the cluster's other control planes, or put this one's /etc/kubernetes/manifests back",
            ))
        }
        _ => {
            let which = membership
                .and_then(Membership::cluster_name)
                .map(|name| format!(" ({name})"))
                .unwrap_or_default();
            let reset = match membership {
                Some(_) => format!("`kbundle reset --limit {}`", host.label()),
                None => "`kubeadm reset` on the host".to_owned(),
            };
            let remedy = format!(
                "take it out of the inventory, or list its cluster's control planes; if that cluster is gone, run {reset}"
            );
            Err(Problem::new(
                Check::OtherCluster,
                format!("it belongs to another cluster{which}"),
                remedy,
            ))
        }
    }
}

/// For each family: the one given, or registered, or else the one on the interface that SSH arrived by.
fn addresses(
    observed: &ObservedHost,
    registered: &[IpAddr],
    settings: &Settings,
) -> Result<Vec<IpAddr>, Problem> {
    let ObservedHost {
        config: host,
        facts,
        arrival,
        ..
    } = observed;
    let own: Vec<_> = facts
        .addresses
        .iter()
        .filter(|own| own.is_routable())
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
            Check::NodeIp,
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
