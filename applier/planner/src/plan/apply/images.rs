//! The steps that get images to pods: importing them, serving them, and restarting what runs a former one.

use kbundle_protocol::{Difference, PartKind};

use super::{
    action::Action,
    planner::Planner,
    task::{ClusterAction, Task},
};
use crate::{
    plan::graph::StepId,
    render::{artifacts::stale_names, mirrors::needs_consent},
};

impl Planner<'_> {
    pub(super) fn import(&mut self, lane: usize, needs: Option<StepId>) {
        let missing = &self.lanes[lane].diff.findings.missing_images;
        if !missing.is_empty() {
            let step = self.then(lane, Action::Import, &[needs]);
            self.plan.steps[step].details = missing.clone();
            self.plan.steps[step].routine = missing.clone();
        }
    }

    /// Plans to take away the names that [`stale_names`] finds.
    pub(super) fn untag(&mut self, lane: usize) {
        let names = stale_names(
            self.desired,
            self.lanes[lane].diff.node,
            self.lanes[lane].diff.runs_bundle,
        );
        if !names.is_empty() && self.lanes[lane].entry.is_none() {
            let step = self.then(lane, Action::Untag, &[]);
            self.plan.steps[step].details = names;
        }
    }

    /// Plans the node's registry. To change how a containerd pulls that the site has configured takes consent.
    pub(super) fn serve_images(&mut self, lane: usize) {
        let (node, planned) = (self.lanes[lane].diff.node, self.plan.steps.len());
        self.configure(lane, PartKind::Registry, &[]);
        self.configure(lane, PartKind::RegistryHosts, &[]);
        self.configure(lane, PartKind::RegistryPath, &[]);
        let is_needed = self.desired.addons.iter().any(|due| due.pulls);
        for step in &mut self.plan.steps[planned..] {
            let Task::OnHost(_, Action::Configure(part)) = step.task else {
                continue;
            };
            if needs_consent(node, part.kind) {
                (step.disruptive, step.optional) = (true, !is_needed);
            }
            let restart = Difference::Restart("containerd.service".to_owned()).to_string();
            if part.kind == PartKind::RegistryPath && !step.details.contains(&restart) {
                step.details.push(restart);
            }
        }
    }

    /// Plans to note the loaded images, once every host has them. From then on, any `apply` would finish the work.
    pub(super) fn record_loaded(&mut self) -> Option<StepId> {
        let (loaded, former) = (&self.desired.loaded, &self.desired.cluster?.loaded);
        if loaded == former {
            return None;
        }
        let needs = Vec::from_iter(self.lanes.iter().map(|lane| lane.last));
        let step = self
            .plan
            .add(Task::OnCluster(ClusterAction::RecordLoaded), needs);
        self.plan.steps[step].details = loaded.changes_from(former);
        Some(step)
    }

    /// Plans to restart the workloads whose pods run an image that another has replaced. Returns whether there are any.
    pub(super) fn restart_outdated(&mut self) -> bool {
        let outdated = &self.desired.outdated;
        if outdated.is_empty() {
            return false;
        }
        let id = self.after_members(ClusterAction::RestartOutdated);
        let step = &mut self.plan.steps[id];
        step.disruptive = true;
        step.details = outdated
            .iter()
            .map(|(workload, image)| format!("restart {workload}, for {image}"))
            .collect();
        true
    }
}
