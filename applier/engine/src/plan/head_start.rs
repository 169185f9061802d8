//! Orders a new cluster's hosts by how soon it needs them: the founder, the other control planes, the workers.
//!
//! Hosts often share a hypervisor, a disk array or a link. Those that are held back lose nothing where they share none:
//! they would have waited for `kubeadm init` and for etcd anyway.

use kbundle_protocol::Entry;

use super::{Action, Task, planner::Planner};
use crate::steps::StepId;

/// Bytes on the founder. More take longer to install than the waits that they are to hide in.
const SMALL: u64 = 1_500_000_000;

impl Planner<'_> {
    pub(super) fn give_head_starts(&mut self) {
        let entering = |entry| self.lanes(|lane| lane.entry == Some(entry));
        let ranks = [Entry::Init, Entry::ControlPlaneJoin, Entry::WorkerJoin].map(entering);
        let is_small = |&lane: &usize| self.lanes[lane].host.artifacts.size() <= SMALL;
        if !ranks[0].first().is_some_and(is_small) {
            return;
        }
        let ranks: Vec<_> = ranks.iter().filter(|rank| !rank.is_empty()).collect();
        for pair in ranks.windows(2) {
            let (earlier, later) = (pair[0], pair[1]);
            let imports = self.steps_of(earlier, |action| matches!(action, Action::Import));
            for install in self.steps_of(later, |action| matches!(action, Action::Install)) {
                self.plan.steps[install].after.extend(&imports);
            }
            // In a relay, hosts take packs as those arrive, which costs the link nothing.
            if !self.site.inventory.relay.enabled {
                let delivers = |action: Action| matches!(action, Action::Deliver);
                let deliveries = self.steps_of(earlier, delivers);
                for delivery in self.steps_of(later, delivers) {
                    self.plan.steps[delivery].after.clone_from(&deliveries);
                }
            }
        }
    }

    fn steps_of(&self, lanes: &[usize], is_meant: impl Fn(Action) -> bool) -> Vec<StepId> {
        let is_among = |index| {
            let mut hosts = lanes.iter().map(|&lane| self.lanes[lane].host);
            hosts.any(|host| host.node.index == index)
        };
        let is_such = |id: &StepId| match self.plan.steps[*id].task {
            Task::OnHost(host, action) => is_meant(action) && is_among(host.node.index),
            Task::OnCluster(_) => false,
        };
        (0..self.plan.steps.len()).filter(is_such).collect()
    }
}
