//! The steps that get the bundle onto hosts, and make them ready to be nodes.

use kbundle_protocol::{Entry, PartKind};

use super::{
    action::Action,
    planner::{Lane, Planner},
};
use crate::{diff::damage, kube::EMPTY_DIRS, plan::graph::StepId};

impl Planner<'_> {
    fn repair(&mut self, lane: usize) {
        let damage = &self.lanes[lane].diff.damage;
        let (details, restarts) = (damage::remedies(damage), !damage.units.is_empty());
        if !details.is_empty() {
            let step = self.then(lane, Action::Repair, &[]);
            self.plan.steps[step].details = details;
            self.plan.steps[step].disruptive =
                restarts && self.lanes[lane].entry.is_none() && !self.lanes[lane].is_broken();
        }
    }

    pub fn deliver(&mut self) {
        let mut init_delivery = None;
        for lane in self.lanes(|lane| lane.diff.needs_delivery()) {
            let step = self.then(lane, Action::Deliver, &[]);
            self.lanes[lane].delivery = Some(step);
            // The init node has the link to itself, so that it can start while the others receive.
            // In a relay they take its packs as those arrive, which costs the link nothing.
            if !self.desired.inventory.relay.enabled {
                self.plan.steps[step].after.extend(init_delivery);
            }
            if self.lanes[lane].entry == Some(Entry::Init) {
                init_delivery = Some(step);
            }
        }
    }

    pub fn prepare_hosts(&mut self) {
        let restarts = |lane: &Lane| {
            [PartKind::Containerd, PartKind::Kubelet]
                .iter()
                .any(|name| lane.diff.drifted(*name).is_some())
        };
        let restarts_any = self
            .lanes
            .iter()
            .any(|lane| lane.entry.is_none() && restarts(lane));
        for lane in self.lanes(|_| true) {
            if self.lanes[lane].diff.node.rejoins && self.desired.cluster.is_some() {
                let step = self.then(lane, Action::SetAside, &[]);
                self.plan.steps[step].details = vec!["delete their emptyDir data, and move its certificates and any etcd data into its store".to_owned()];
                self.plan.steps[step].deletes = vec![EMPTY_DIRS.to_owned()];
            }
            self.repair(lane);
        }
        self.plan_members_extras();
        for lane in self.lanes(|_| true) {
            let diff = self.lanes[lane].diff;
            // Before the agent runs a hook or a program of the bundle's.
            self.configure(lane, PartKind::Fapolicyd, &[]);
            if self.lanes[lane].entry.is_some() {
                self.plan_extras(lane);
            }
            // While the host still shows its former bundle, by which a later run would know to do this.
            self.untag(lane);
            let delivery = self.lanes[lane].leave_delivery_running();
            // The switch installs and restarts, once the node is drained.
            let switches = self.lanes[lane].change.programs;
            if switches {
                self.stage_binaries(lane);
            } else if !diff.findings.programs_installed {
                if self.lanes[lane].entry.is_none() && !diff.findings.new_programs.is_empty() {
                    self.then(lane, Action::StageBinaries, &[]);
                }
                self.then(lane, Action::Install, &[]);
            }
            self.configure(lane, PartKind::Firewalld, &[]);
            self.configure(lane, PartKind::System, &[]);
            self.configure(lane, PartKind::Mounts, &[]);
            // Before any probe needs them.
            self.configure(lane, PartKind::PodRoutes, &[]);
            if diff.drifted(PartKind::PodNetwork).is_some() {
                self.then(lane, Action::PodNetwork, &[]);
            }
            if !switches {
                self.configure(lane, PartKind::Containerd, &[]);
            }
            self.import(lane, None);
            self.lanes[lane].also_needed = delivery;
            self.configure(lane, PartKind::ImageRestore, &[]);
            self.serve_images(lane);
            if !switches {
                self.configure(lane, PartKind::Kubelet, &[]);
            }
            if self.lanes[lane].is_broken() && restarts_any && !switches {
                let step = self.then(lane, Action::AwaitKubelet, &[]);
                self.mended.push(step);
            }
            // New settings bring their files along, so that both can be taken back.
            if self.lanes[lane].change.settings.is_none() {
                self.configure(lane, PartKind::MountedFiles, &[]);
            }
            // A joining control plane points the name at a peer until it can serve itself.
            if self.lanes[lane].entry != Some(Entry::ControlPlaneJoin) {
                self.configure(lane, PartKind::ApiName, &[]);
            }
        }
    }
}

impl Lane<'_> {
    /// Lets a blank host install what has arrived while the rest is on its way. Gives the delivery, which its later steps need.
    fn leave_delivery_running(&mut self) -> Option<StepId> {
        self.last
            .take_if(|last| self.diff.installs_early() && Some(*last) == self.delivery)
    }
}
