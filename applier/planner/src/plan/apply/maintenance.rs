//! The steps that keep an ageing cluster going: etcd's quota, certificates that are due, and the service that does the rest.

use kbundle_protocol::{Flag, PartKind, etcd_quota};

use super::{
    action::Action,
    planner::Planner,
    task::{ClusterAction, Task},
};
use crate::{
    diff::change::{self, ETCD},
    kube::ClusterState,
    model::DesiredState,
    render::overlay::Aspect,
    text::megabytes,
};

/// etcd's quota in bytes, with the inventory's settings.
pub fn quota(desired: &DesiredState, cluster: &ClusterState) -> u64 {
    etcd_quota(&Flag::listed(
        &change::cluster_config(desired, cluster, false),
        ETCD,
    ))
}

pub fn raises_quota(desired: &DesiredState, cluster: &ClusterState) -> bool {
    desired.settings.ours
        && quota(desired, cluster) > etcd_quota(&Flag::listed(&cluster.config, ETCD))
}

impl Planner<'_> {
    /// Before all else, since any other change is judged by what the cluster then writes.
    pub(super) fn relieve_etcd(&mut self) {
        let desired = self.desired;
        let Some(cluster) = desired.cluster.filter(|it| it.etcd_is_full) else {
            return;
        };
        // A member with the lower quota would raise the alarm again.
        let raises = raises_quota(desired, cluster);
        for lane in
            self.lanes(|lane| raises && lane.entry.is_none() && lane.diff.node.is_control_plane())
        {
            self.disrupt(
                lane,
                Action::RaiseQuota,
                vec![format!(
                    "restart etcd with {}",
                    megabytes(quota(desired, cluster))
                )],
            );
        }
        let needs = std::mem::take(&mut self.gate).into_iter().map(Some);
        self.clearance = Some(
            self.plan
                .add(Task::OnCluster(ClusterAction::RelieveEtcd), needs),
        );
    }

    /// A node at a time. Without consent it is left to the control planes themselves.
    pub(super) fn renew_certificates(&mut self) {
        for lane in self.lanes(|lane| lane.entry.is_none() && !lane.is_broken()) {
            let facts = self.lanes[lane].diff.node.facts();
            // An upgrade renews them too.
            if facts.renewal.is_some()
                || (facts.renewal_is_due && !self.lanes[lane].change.control_plane)
            {
                let restarted = match self.lanes[lane].diff.node.is_control_plane() {
                    true => "restart its API server, controller manager, scheduler and kubelet",
                    false => "restart its kubelet",
                };
                let step = self.stage(lane, Action::Renew, vec![restarted.to_owned()]);
                let step = &mut self.plan.steps[step];
                (step.disruptive, step.optional) = (true, facts.renewal.is_none());
            }
        }
    }

    pub(super) fn start_maintenance(&mut self) {
        let (inventory, mut changes) = (self.desired.inventory, Vec::new());
        for lane in self.lanes(|lane| lane.diff.node.is_control_plane()) {
            let is_drifted = self.lanes[lane]
                .diff
                .drifted(PartKind::Maintenance)
                .is_some();
            // Before the service, so that the next run tries again if the directory does not work.
            let has_etcd = self.desired.cluster.is_none_or(|it| it.etcd.is_some());
            if is_drifted && has_etcd && inventory.backups.directory.is_some() {
                self.then(
                    lane,
                    Action::Backup {
                        before_upgrade: false,
                    },
                    &[],
                );
            }
            if is_drifted
                && inventory.backups.directory.is_some()
                && !inventory.backups.recipients.is_empty()
            {
                let name = &self.lanes[lane].diff.node.name;
                self.plan.warnings.push(format!("{name}: its own backups are not encrypted: `recipients` is for `kbundle backup`"));
            }
            self.configure(lane, PartKind::Maintenance, &[]);
            let is_reissued = self.lanes[lane]
                .change
                .settings
                .iter()
                .flatten()
                .any(|it| *it == Aspect::ApiCertificate);
            changes.extend((is_drifted || is_reissued).then_some(self.lanes[lane].last));
        }
        if inventory.cluster.floating_ip.is_some() && !changes.is_empty() {
            self.plan
                .add(Task::OnCluster(ClusterAction::AwaitFloatingIp), changes);
        }
    }
}
