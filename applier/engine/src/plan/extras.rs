//! The steps for what a bundle holds besides Kubernetes: packages, files, hooks and add-ons.

use kbundle_bundles::When;
use kbundle_protocol::Entry;

use super::{Action, ClusterAction, Task, planner::Planner};
use crate::site::Due;

impl<'a> Planner<'a> {
    /// Hooks come last, since they may need the packages and the files.
    pub(super) fn furnish(&mut self, lane: usize) {
        let host = self.lanes[lane].host;
        let (node, findings) = (host.node, &host.findings);
        if node.host.set_hostname && node.facts.hostname != node.name.as_str() {
            self.then(lane, Action::SetHostname, &[]);
        }
        for (action, details) in [
            (Action::InstallPackages, &findings.missing_packages),
            (Action::PlaceFiles, &findings.file_changes),
        ] {
            if !details.is_empty() {
                let step = self.then(lane, action, &[]);
                self.plan.steps[step].details = details.clone();
            }
        }
        self.run_hooks(lane, When::BeforePrepare);
    }

    pub(super) fn run_hooks(&mut self, lane: usize, when: When) {
        let host = self.lanes[lane].host;
        for hook in host.artifacts.extras.hooks_due(host.node, when) {
            self.then(lane, Action::SiteHook(hook), &[]);
        }
    }

    /// The control plane that runs Helm and kubectl.
    fn installer(&self) -> Option<usize> {
        let lanes = self.lanes(|lane| lane.host.node.is_control_plane());
        lanes.into_iter().min_by_key(|&lane| {
            (
                self.lanes[lane].entry != Some(Entry::Init),
                !self.lanes[lane].serves(),
            )
        })
    }

    /// No host is changed until this has passed.
    pub(super) fn rehearse_addons(&mut self) {
        if let Some(lane) = self
            .installer()
            .filter(|_| self.site.addons.iter().any(|due| due.is_unrehearsed))
        {
            self.clearance = Some(self.then(lane, Action::RehearseAddons, &[]));
        }
    }

    /// The pod network and the add-ons before it, which cannot wait for nodes to be ready; and the rest.
    pub(super) fn addons_by_stage(&self) -> (&'a [Due<'a>], &'a [Due<'a>]) {
        let addons = &self.site.addons;
        addons.split_at(
            addons
                .iter()
                .position(|due| due.addon.pod_network)
                .map_or(0, |place| place + 1),
        )
    }

    pub(super) fn install_addons(&mut self, addons: &'a [Due<'a>]) {
        let Some(lane) = self.installer() else {
            return;
        };
        for due in addons {
            let dns = self
                .plan
                .steps
                .iter()
                .position(|step| matches!(step.task, Task::OnCluster(ClusterAction::AwaitDns)));
            // A host that fails to join holds up no add-on, but a member without the images would break one.
            let members = self
                .lanes
                .iter()
                .filter(|lane| lane.entry.is_none())
                .map(|lane| lane.last);
            let needs: Vec<_> = members
                .chain(self.gate.iter().copied().map(Some))
                .chain([dns])
                .collect();
            let after = self.lanes.iter().filter_map(|lane| lane.last).collect();
            let id = self.then(lane, Action::Addon(due), &needs);
            let step = &mut self.plan.steps[id];
            (step.after, step.disruptive) =
                (after, due.is_running || !self.site.settings.is_created());
            if !due.former.objects.is_empty() {
                step.details
                    .push("delete the objects that it no longer has".to_owned());
            }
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
            self.network = self.network.or(due.addon.pod_network.then_some(id));
            self.gate.push(id);
        }
    }
}
