//! The steps for what a bundle holds besides Kubernetes: packages, files, hooks and add-ons.

use std::collections::BTreeSet;

use kbundle_bundles::When;
use kbundle_manifests::Check;
use kbundle_protocol::{Entry, Unfinished};

use super::{
    action::{Action, ProbeAfter},
    planner::Planner,
    rollout::is_guarded,
    task::{ClusterAction, Task},
};
use crate::{diff::NodeDiff, model::PendingAddon, render::labels_and_taints};

/// Hooks come last, since they may need the packages and the files.
fn extras<'a>(diff: &'a NodeDiff<'a>) -> Vec<(Action<'a>, Vec<String>)> {
    let (node, findings) = (diff.node, &diff.findings);
    let renames = node.config().set_hostname && node.facts().hostname != node.name.as_str();
    let changes = [
        (Action::InstallPackages, &findings.missing_packages),
        (Action::PlaceFiles, &findings.file_changes),
    ];
    let changes = changes
        .into_iter()
        .filter(|(_, details)| !details.is_empty());
    let hooks = diff.artifacts.extras.hooks_due(node, When::BeforePrepare);
    Vec::from_iter(renames.then_some((Action::SetHostname, Vec::new())))
        .into_iter()
        .chain(changes.map(|(action, details)| (action, details.clone())))
        .chain(hooks.map(|hook| (Action::SiteHook(hook), Vec::new())))
        .collect()
}

/// One worker for each set of labels and taints. An add-on's pods may run on those alone, and break them.
pub fn sample_workers<'a, 'b>(
    diffs: impl Iterator<Item = &'b NodeDiff<'a>>,
) -> Vec<&'b NodeDiff<'a>> {
    let mut workers = Vec::from_iter(
        diffs.filter(|diff| !diff.node.is_control_plane() && !diff.node.waives(Check::Probe)),
    );
    workers.sort_by_key(|diff| (!diff.node.worked(), diff.node.id()));
    let mut seen = BTreeSet::new();
    workers.retain(|diff| {
        let taints = Vec::from_iter(
            labels_and_taints::listed_taints(diff.node)
                .iter()
                .map(ToString::to_string),
        );
        seen.insert((labels_and_taints::labels(diff.node), taints))
    });
    workers
}

impl<'a> Planner<'a> {
    /// Plans the hostname, packages, files and hooks of a host that has yet to join.
    pub(super) fn plan_extras(&mut self, lane: usize) {
        for (action, details) in extras(self.lanes[lane].diff) {
            let step = self.then(lane, action, &[]);
            self.plan.steps[step].details = details;
        }
    }

    pub(super) fn plan_members_extras(&mut self) {
        let resumes = |diff: &NodeDiff| diff.node.is_midway(Unfinished::Files);
        let mut members = self.lanes(|lane| {
            lane.entry.is_none() && (resumes(lane.diff) || !extras(lane.diff).is_empty())
        });
        members.sort_by_key(|&lane| self.lanes[lane].diff.node.facts().receipt.proven);
        // The bundle that a member runs may name a package that is still at a lower version there.
        let catches_up = members
            .iter()
            .map(|&lane| self.lanes[lane].diff)
            .all(|diff| {
                diff.runs_bundle && matches!(extras(diff)[..], [(Action::InstallPackages, _)])
            });
        let planned = self.plan.steps.len();
        self.in_batches(members, |planner, lane| {
            let diff = planner.lanes[lane].diff;
            for (action, details) in extras(diff) {
                match action {
                    Action::SetHostname => _ = planner.stage(lane, action, details),
                    _ => planner.disrupt(lane, action, details),
                }
            }
            let has_files = resumes(diff) || !diff.findings.file_changes.is_empty();
            if is_guarded(planner.desired, diff.node, Unfinished::Files) {
                planner.stage(
                    lane,
                    Action::Probe(if has_files {
                        ProbeAfter::Files
                    } else {
                        ProbeAfter::Change
                    }),
                    Vec::new(),
                );
            }
        });
        for step in &mut self.plan.steps[planned..] {
            step.optional = catches_up;
            if matches!(step.task, Task::OnHost(diff, Action::PlaceFiles) if diff.findings.drops_files)
            {
                step.deletes = vec!["the files that the bundle has dropped".to_owned()];
            }
        }
    }

    /// Plans the `after-join` hooks that members have not run.
    pub(super) fn run_hooks_on_members(&mut self) {
        let hooks =
            |diff: &'a NodeDiff<'a>| diff.artifacts.extras.hooks_due(diff.node, When::AfterJoin);
        let members = Vec::from_iter((0..self.lanes.len()).filter(|&lane| {
            self.lanes[lane].entry.is_none() && hooks(self.lanes[lane].diff).next().is_some()
        }));
        self.in_batches(members, |planner, lane| {
            for hook in hooks(planner.lanes[lane].diff) {
                planner.disrupt(lane, Action::SiteHook(hook), Vec::new());
            }
            if planner.desired.can_run_pods() {
                planner.stage(lane, Action::Probe(ProbeAfter::Change), Vec::new());
            }
        });
    }

    /// The control plane that runs Helm and kubectl.
    fn installer(&self) -> Option<usize> {
        let lanes = self.lanes(|lane| lane.diff.node.is_control_plane());
        lanes.into_iter().min_by_key(|&lane| {
            (
                self.lanes[lane].entry != Some(Entry::Init),
                !self.lanes[lane].serves(),
            )
        })
    }

    /// Plans the check of add-ons' images. No host is changed until it has passed.
    pub(super) fn rehearse_addons(&mut self) {
        if let Some(lane) = self
            .installer()
            .filter(|_| self.desired.addons.iter().any(|due| due.is_unrehearsed))
        {
            self.clearance = Some(self.then(lane, Action::RehearseAddons, &[]));
        }
    }

    /// The pod network and the add-ons before it, which cannot wait for nodes to be ready; and the rest.
    pub(super) fn addons_by_stage(&self) -> (&'a [PendingAddon<'a>], &'a [PendingAddon<'a>]) {
        let addons = &self.desired.addons;
        addons.split_at(
            addons
                .iter()
                .position(|due| due.addon.pod_network)
                .map_or(0, |place| place + 1),
        )
    }

    /// Plans the probes that follow the add-ons. An add-on can break what all pods depend on, such as DNS.
    pub(super) fn probe_addons(&mut self, any_changes: bool) {
        let is_due = any_changes && self.desired.can_run_pods();
        if let Some(installer) = self.installer().filter(|_| is_due) {
            let samples = sample_workers(self.lanes.iter().map(|lane| lane.diff));
            for (index, lane) in self.lanes.iter_mut().enumerate() {
                let node = lane.diff.node;
                let is_sampled = samples.iter().any(|it| it.node.id() == node.id());
                lane.is_probed_last |=
                    (index == installer || is_sampled) && !node.waives(Check::Probe);
            }
        }
        let needs = Vec::from_iter(self.gate.iter().copied().map(Some));
        for lane in self.lanes(|lane| lane.is_probed_last) {
            let step = self.then(lane, Action::Probe(ProbeAfter::Run), &needs);
            self.gate.push(step);
        }
    }

    /// Plans to take out the add-ons that are no longer wanted, before others may want their names. Returns whether there are any.
    pub(super) fn uninstall_addons(&mut self) -> bool {
        for (place, leaving) in self.desired.leaving.iter().enumerate() {
            let id = self.after_members(ClusterAction::Uninstall(place));
            let step = &mut self.plan.steps[id];
            // A new add-on may be this one under another name.
            (step.disruptive, step.optional) =
                (true, self.desired.addons.iter().all(|due| due.is_running));
            step.details.clone_from(&leaving.pruning.details);
            step.deletes = leaving.pruning.deletes(&leaving.name);
        }
        !self.desired.leaving.is_empty()
    }

    pub(super) fn install_addons(&mut self, addons: &'a [PendingAddon<'a>]) {
        let Some(lane) = self.installer() else {
            return;
        };
        for due in addons {
            // A host that fails to join holds up no add-on, but a member without the images would break one.
            let members = self
                .lanes
                .iter()
                .filter(|lane| lane.entry.is_none())
                .map(|lane| lane.last);
            let needs: Vec<_> = members
                .chain(self.gate.iter().copied().map(Some))
                .chain([self.dns.filter(|_| !due.is_running), self.safeguards])
                .collect();
            // One that runs may be what has broken DNS.
            let after = Vec::from_iter(
                self.lanes
                    .iter()
                    .filter_map(|lane| lane.last)
                    .chain(self.dns),
            );
            let id = self.then(lane, Action::Addon(due), &needs);
            let step = &mut self.plan.steps[id];
            step.after.extend(after);
            step.disruptive = due.is_running || !self.desired.settings.is_created();
            step.optional = step.disruptive && due.is_repair;
            step.details.extend(
                due.addon
                    .chart
                    .iter()
                    .map(|chart| match &due.former.version {
                        Some(former) if *former != chart.version => {
                            format!("chart {} {former} → {}", chart.name, chart.version)
                        }
                        _ => format!("chart {} {}", chart.name, chart.version),
                    }),
            );
            if due.is_running && !due.former.has_run && due.former.release.is_none() {
                step.details.push(
                    "take over the Helm release of this name, and replace its values".to_owned(),
                );
            }
            step.details
                .extend(due.changes.iter().chain(&due.pruning.details).cloned());
            step.deletes = due.pruning.deletes(&due.addon.name);
            self.network = self.network.or(due.addon.pod_network.then_some(id));
            self.gate.push(id);
        }
    }
}
