//! A node that is to go, and whether the cluster can do without it.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use kbundle_manifests::{
    Check,
    inventory::{Host, Inventory},
};
use kbundle_protocol::Receipt;

use crate::{
    kube::{
        ClusterState,
        etcd::{self, Voter},
        objects::KubeNode,
    },
    model::{HostId, ObservedHost, membership},
    problem::Problem,
};

/// All that there is of a node. Any part may be gone already.
#[derive(Debug)]
pub struct Target<'a> {
    pub name: String,
    pub object: Option<&'a KubeNode>,
    pub members: Vec<&'a etcd::Member>,
    pub listed: Option<&'a Host>,
    /// Its place in the fleet, if it answered.
    pub reached: Option<HostId>,
    /// What kbundle installed for this cluster is on it.
    pub needs_cleaning: bool,
    /// The volumes whose data lies on it.
    pub volumes: Vec<String>,
    /// For the plan: what is lost as its pods end, and as it is cleaned.
    pub lost_with_pods: Vec<String>,
    pub drain_blockers: Vec<Problem>,
    pub erasures: Vec<String>,
}

fn listed_ips(host: &Host) -> impl Iterator<Item = IpAddr> {
    let address = host
        .address
        .as_ref()
        .and_then(|address| address.host.parse().ok());
    host.node_ips.iter().copied().chain(address)
}

impl<'a> Target<'a> {
    pub fn find(
        who: &str,
        inventory: &'a Inventory,
        hosts: &'a [ObservedHost],
        cluster: &'a ClusterState,
    ) -> Result<Self, Problem> {
        let who = &who.to_lowercase();
        let address = who.parse::<IpAddr>().ok();
        let is_called = |host: &Host| {
            host.label().eq_ignore_ascii_case(who)
                || host
                    .address
                    .as_ref()
                    .is_some_and(|it| it.host.eq_ignore_ascii_case(who))
        };
        let at_address = cluster
            .nodes
            .iter()
            .find(|node| address.is_some_and(|ip| node.internal_ips.contains(&ip)));
        let given = cluster
            .node(who)
            .or(at_address)
            .map(|node| node.name.clone());
        let observed = match &given {
            Some(name) => hosts.iter().find(|host| host.name(inventory) == *name),
            None => hosts
                .iter()
                .find(|host| host.name(inventory) == *who || is_called(&host.config)),
        };
        let reached = observed.map(|host| host.id);
        let listed = observed
            .map(|it| &it.config)
            .or_else(|| inventory.hosts.iter().find(|host| is_called(host)));
        let name = given
            .or_else(|| observed.map(|host| host.name(inventory)))
            .or_else(|| Some(listed?.name.as_ref()?.to_string()))
            .unwrap_or_else(|| who.clone());
        let object = cluster.node(&name);

        let needs_cleaning = observed.is_some_and(
            |ObservedHost {
                 facts, selected, ..
             }| {
                let is_here = match &facts.kubernetes.ca {
                    Some(ca) => {
                        membership::same_ca(ca, &cluster.ca) && facts.receipt.membership.is_some()
                    }
                    None => facts.receipt != Receipt::default(),
                };
                *selected && is_here
            },
        );
        let mut ips: Vec<_> = object.map(|it| it.internal_ips.clone()).unwrap_or_default();
        let listed = listed.or_else(|| {
            let is_it = |host: &&Host| {
                host.name.as_ref().map_or_else(
                    || listed_ips(host).any(|ip| ips.contains(&ip)),
                    |own| own.as_str() == name,
                )
            };
            inventory.hosts.iter().find(is_it)
        });
        if ips.is_empty() {
            ips.extend(
                address
                    .into_iter()
                    .chain(listed.into_iter().flat_map(listed_ips)),
            );
            ips.extend(
                observed
                    .into_iter()
                    .flat_map(|host| &host.facts.addresses)
                    .map(|own| own.address.addr()),
            );
        }
        // Another node may have been given a dead one's address.
        let is_its = |member: &&etcd::Member| {
            member.name == name
                || (cluster.node(&member.name).is_none()
                    && member.ips().any(|ip| ips.contains(&ip)))
        };
        let members: Vec<_> = cluster.etcd.iter().flatten().filter(is_its).collect();

        if listed.is_some_and(|host| !host.managed) {
            let remedy = "adopt it first; or take it out of the inventory, and kbundle removes it from the cluster without touching the host";
            return Err(Problem::new(Check::NotManaged, "it has managed = false", remedy).on(name));
        } else if listed.is_none() && object.is_none() && members.is_empty() {
            let names: Vec<_> = cluster.nodes.iter().map(|node| &*node.name).collect();
            let cause = format!("neither the cluster nor the inventory has a node {who}");
            return Err(Problem::new(
                Check::UnknownNode,
                cause,
                format!("name one of these: {}", names.join(", ")),
            ));
        }
        Ok(Self {
            name,
            object,
            members,
            listed,
            reached,
            needs_cleaning,
            volumes: Vec::new(),
            lost_with_pods: Vec::new(),
            drain_blockers: Vec::new(),
            erasures: Vec::new(),
        })
    }

    /// Whether its host keeps its kubelet's certificate, and may boot again.
    pub fn needs_fence(&self, hosts: &[ObservedHost]) -> bool {
        !self.needs_cleaning
            && self
                .reached
                .is_none_or(|host| hosts[host].facts.kubernetes.kubelet_kubeconfig)
    }

    pub fn volume_problem(&self) -> Option<Problem> {
        let cause = format!(
            "these have their data on it, and their pods can run nowhere else:\n{}",
            self.volumes.join("\n")
        );
        let remedy = "move the data and delete the claims first, or pass --abandon-volumes";
        (!self.volumes.is_empty())
            .then(|| Problem::new(Check::Volumes, cause, remedy).on(&self.name))
    }
}

pub fn member_ids<'a>(targets: &'a [Target]) -> Vec<&'a str> {
    targets
        .iter()
        .flat_map(|target| &target.members)
        .map(|member| &*member.id)
        .collect()
}

pub fn stays(node: &KubeNode, targets: &[Target]) -> bool {
    !targets.iter().any(|target| target.name == node.name)
}

/// Why the cluster cannot do without these nodes.
pub fn harm(
    targets: &[Target],
    cluster: &ClusterState,
    voters: &[Voter],
    another_answers: bool,
) -> Option<Problem> {
    let is_endpoint = |ip: &IpAddr| {
        cluster.server.starts_with(&format!(
            "https://{}",
            SocketAddr::new(*ip, 0).to_string().trim_end_matches('0')
        ))
    };
    let holds_endpoint = |target: &&Target| {
        target
            .object
            .is_some_and(|node| node.internal_ips.iter().any(is_endpoint))
    };
    if !cluster
        .nodes
        .iter()
        .any(|node| node.is_control_plane() && stays(node, targets))
    {
        let remedy =
            "add another with `kbundle apply` first; to end the cluster, use `kbundle reset`";
        Some(Problem::new(
            Check::LastControlPlane,
            "the cluster would have no control plane left",
            remedy,
        ))
    } else if let Some(target) = targets.iter().find(holds_endpoint) {
        let cause = format!(
            "every node reaches the API at its address, {}",
            cluster.server
        );
        let remedy =
            "first give the cluster an endpoint that outlives it: a name, or a load balancer";
        Some(Problem::new(Check::Endpoint, cause, remedy).on(&target.name))
    } else if let Some(cause) = etcd::loss(voters, &member_ids(targets)) {
        Some(Problem::new(
            Check::Quorum,
            cause,
            "bring those up, or remove them first",
        ))
    } else {
        let cause = "none of the control planes that stay answered";
        (!another_answers).then(|| {
            Problem::new(
                Check::NoCluster,
                cause,
                "list one in the inventory, and bring it up",
            )
        })
    }
}
