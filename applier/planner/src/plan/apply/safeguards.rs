//! What the cluster holds so that it refuses what would not work, keeps DNS through a drain, and keeps its routes current.

use super::{
    action::{Action, CoreAddon},
    planner::Planner,
    task::{ClusterAction, Task},
};
use crate::{
    kube::{ClusterState, admission::NETWORK_POLICIES},
    model::{DesiredState, Node},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Safeguard {
    RequireSigners,
    RefuseNetworkPolicies(bool),
    DnsBudget,
    ShareNodes,
    /// A removal was cut off before it deleted this Node.
    Unfence(String),
}

impl Safeguard {
    fn describe(&self) -> String {
        match self {
            Self::RequireSigners => {
                "from now on, take only bundles that these signers have signed".to_owned()
            }
            Self::RefuseNetworkPolicies(true) => {
                "refuse a NetworkPolicy, which nothing would enforce".to_owned()
            }
            Self::RefuseNetworkPolicies(false) => "no longer refuse a NetworkPolicy".to_owned(),
            Self::DnsBudget => "give CoreDNS a disruption budget".to_owned(),
            Self::ShareNodes => "let nodes read each other's pod ranges".to_owned(),
            Self::Unfence(node) => format!("let {node} register again"),
        }
    }
}

/// The safeguards that are missing, or no longer wanted.
pub fn safeguards(desired: &DesiredState) -> Vec<Safeguard> {
    let blank = ClusterState::default();
    let (cluster, refuses) = (
        desired.cluster.unwrap_or(&blank),
        desired.refuses_network_policies(),
    );
    let noted = desired.settings.record.noted_signers();
    let lacks_copy = |node: &Node| {
        node.is_control_plane() && noted.is_some() && node.facts().receipt.signers != noted
    };
    let own = [
        (
            Safeguard::RequireSigners,
            (desired.signers.is_some() && desired.signers != desired.settings.record.signers)
                || desired.selected().any(lacks_copy),
        ),
        (
            Safeguard::RefuseNetworkPolicies(refuses),
            refuses != cluster.policies.contains(NETWORK_POLICIES),
        ),
        (
            Safeguard::DnsBudget,
            can_spread_dns(desired) && !cluster.dns_has_budget,
        ),
        (
            Safeguard::ShareNodes,
            desired.settings.has_default_network() && !cluster.shares_nodes,
        ),
    ];
    let own = own
        .into_iter()
        .filter_map(|(safeguard, is_due)| (is_due && desired.settings.ours).then_some(safeguard));
    let fenced = cluster
        .nodes
        .iter()
        .map(|node| &node.name)
        .filter(|name| cluster.is_fenced(name));
    own.chain(fenced.cloned().map(Safeguard::Unfence)).collect()
}

fn can_spread_dns(desired: &DesiredState) -> bool {
    let members = desired.cluster.map_or(0, |cluster| cluster.nodes.len());
    let nodes = members
        + desired
            .joining()
            .filter(|node| node.object.is_none())
            .count();
    desired.settings.ours && desired.has_dns() && nodes > 1
}

impl Planner<'_> {
    pub(super) fn set_safeguards(&mut self) {
        let details = Vec::from_iter(safeguards(self.desired).iter().map(Safeguard::describe));
        if !details.is_empty() && !self.lanes.is_empty() {
            let step = self.plan.add(
                Task::OnCluster(ClusterAction::SetSafeguards),
                [self.init, self.clearance],
            );
            self.plan.steps[step].details = details;
            self.safeguards = Some(step);
        }
    }

    /// Plans to make a deleted kube-proxy or CoreDNS again, and returns whether it planned either.
    pub(super) fn restore_core_addons(&mut self) -> bool {
        let desired = self.desired;
        let Some(cluster) = desired.cluster.filter(|it| {
            desired.settings.ours && it.version().as_ref() == Some(&desired.lock.kubernetes)
        }) else {
            return false;
        };
        let Some(&lane) = self
            .lanes(|lane| {
                lane.entry.is_none() && lane.diff.node.is_control_plane() && lane.serves()
            })
            .first()
        else {
            return false;
        };
        let lacks_proxy = desired.has_kube_proxy() && cluster.kube_proxy_set().is_none();
        if lacks_proxy {
            // The site may have put something else in its place.
            let step = self.then(lane, Action::RestoreAddon(CoreAddon::KubeProxy), &[]);
            let step = &mut self.plan.steps[step];
            (step.disruptive, step.optional) = (true, true);
        }
        let lacks_dns =
            desired.has_dns() && cluster.dns.is_none() && cluster.dns_servers.is_empty();
        if lacks_dns {
            self.then(lane, Action::RestoreAddon(CoreAddon::CoreDns), &[]);
        }
        lacks_dns || lacks_proxy
    }

    /// Plans to spread CoreDNS over the nodes. A new cluster of several hosts has this from its start.
    pub(super) fn spread_dns(&mut self) {
        let desired = self.desired;
        let Some(dns) = desired.cluster.and_then(|cluster| cluster.dns.as_ref()) else {
            return;
        };
        let spec = &dns["spec"]["template"]["spec"];
        let is_spread =
            spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
                .is_array()
                || spec["topologySpreadConstraints"].is_array();
        let is_whole = desired.selected().count() >= desired.inventory.hosts.len();
        if can_spread_dns(desired) && desired.can_run_pods() && is_whole && !is_spread {
            let lanes = Vec::from_iter(self.lanes.iter().map(|lane| lane.last));
            let id = self.plan.add(
                Task::OnCluster(ClusterAction::SpreadDns),
                lanes.into_iter().chain([self.dns]),
            );
            let (step, asks) = (
                &mut self.plan.steps[id],
                desired.settings.record.revision == 0,
            );
            (step.disruptive, step.optional) = (asks, asks);
            step.details
                .push("restart CoreDNS, a pod at a time".to_owned());
        }
    }
}
