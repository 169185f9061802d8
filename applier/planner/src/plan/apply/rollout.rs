//! The steps that change a working cluster: control planes one at a time, then add-ons, then workers in batches.
//!
//! Each stage needs the one before, so a failure stops the rollout and leaves a cluster that the next run resumes.

use kbundle_manifests::Check;
use kbundle_protocol::{PartKind, Unfinished};

use super::{
    action::{Action, DrainHook, ProbeAfter},
    planner::{Lane, Planner},
    task::{ClusterAction, Task},
};
use crate::{
    diff::change,
    kube::{ClusterState, Overlay},
    model::{DesiredState, JoinState, Node},
    plan::graph::StepId,
    render::{self, diff},
};

/// Whether a change to a member is judged by the probe. One that did not work before would fail it either way.
pub fn is_guarded(desired: &DesiredState, node: &Node, change: Unfinished) -> bool {
    desired.can_run_pods() && (node.worked() || node.is_midway(change))
}

/// Whether workers are waited for once this control plane's API server has restarted.
pub fn awaits_workers(desired: &DesiredState, node: &Node) -> bool {
    let mut nodes = desired.cluster.into_iter().flat_map(|it| &it.nodes);
    nodes.any(|it| it.is_ready() && !it.is_control_plane()) && !node.waives(Check::Probe)
}

impl<'a> Planner<'a> {
    pub(super) fn stage_binaries(&mut self, lane: usize) {
        let diff = self.lanes[lane].diff;
        // Importing takes a containerd that runs, and the one that it was switching to may not.
        if diff.node.is_midway(Unfinished::Programs) && !diff.findings.missing_images.is_empty() {
            self.then(lane, Action::Rollback, &[]);
        }
        self.then(lane, Action::StageBinaries, &[]);
    }

    pub(super) fn roll_out(&mut self) {
        let Some(cluster) = self.desired.cluster else {
            return;
        };
        let planned = self.plan.steps.len();
        // Nothing that works is touched until every member has all that it will need.
        self.gate = self
            .lanes
            .iter()
            .filter(|lane| lane.entry.is_none())
            .filter_map(|lane| lane.last)
            .chain(self.clearance)
            .collect();

        let mut control_planes =
            self.lanes(|lane| lane.entry.is_none() && lane.diff.node.is_control_plane());
        control_planes.sort_by_key(|&lane| {
            (
                self.lanes[lane].serves(),
                self.lanes[lane]
                    .diff
                    .node
                    .facts()
                    .receipt
                    .unfinished
                    .is_empty(),
            )
        });
        if self.lanes.iter().any(|lane| lane.change.control_plane) {
            let changing = self.lanes(|lane| lane.change.control_plane || lane.change.programs);
            self.prove_others(&changing);
        }
        self.roll_control_planes(cluster, &control_planes);
        self.roll_addons(cluster, control_planes.first().copied());
        self.roll_workers();
        if self.plan.steps.len() == planned {
            self.gate.clear();
        }
    }

    /// A step that needs the stage before, and is a stage itself.
    pub(super) fn stage(
        &mut self,
        lane: usize,
        action: Action<'a>,
        details: Vec<String>,
    ) -> StepId {
        let needs: Vec<_> = self.gate.iter().copied().map(Some).collect();
        let step = self.then(lane, action, &needs);
        self.plan.steps[step].details = details;
        self.gate = vec![step];
        step
    }

    pub(super) fn disrupt(&mut self, lane: usize, action: Action<'a>, details: Vec<String>) {
        let step = self.stage(lane, action, details);
        self.plan.steps[step].disruptive = true;
    }

    fn roll_control_planes(&mut self, cluster: &ClusterState, lanes: &[usize]) {
        let desired = self.desired;
        let upgrades = lanes
            .iter()
            .any(|&lane| self.lanes[lane].change.control_plane);
        let config = change::cluster_config(desired, cluster, upgrades);
        let differs = config != cluster.config
            || Overlay::wanted(desired).cluster != desired.settings.record.applied.cluster;
        let mut new_config = (desired.settings.ours && differs)
            .then(|| diff::of_documents(&cluster.config, &config));
        let mut set_config = |planner: &mut Self, lane| {
            if let Some(details) = new_config.take() {
                planner.stage(lane, Action::SetConfig { upgrades }, details);
            }
        };
        let is_resumed = |lane: &usize| {
            self.lanes[*lane]
                .diff
                .node
                .is_midway(Unfinished::ControlPlane)
        };
        // The backup that counts is the one from before the first attempt.
        let is_done = |node: &Node| {
            node.is_control_plane()
                && node.join_state == JoinState::Member
                && change::outdated_components(desired, node).is_empty()
        };
        let has_begun = lanes.iter().any(is_resumed) || desired.nodes.iter().any(is_done);
        let saves = upgrades && cluster.etcd.is_some() && !has_begun;
        let mut first = cluster.version().as_ref() != Some(&desired.lock.kubernetes)
            || lanes.iter().any(is_resumed);
        let needs = Vec::from_iter(self.gate.iter().copied().map(Some));
        for &lane in lanes {
            if saves && self.lanes[lane].serves() {
                let step = self.then(
                    lane,
                    Action::Backup {
                        before_upgrade: true,
                    },
                    &needs,
                );
                self.gate.push(step);
            }
        }
        for &lane in lanes {
            let Lane { diff, change, .. } = &self.lanes[lane];
            let (diff, is_upgraded, aspects) =
                (*diff, change.control_plane, change.settings.clone());
            // The first step that restarts components with new settings brings their files.
            let drifted = diff
                .drifted(PartKind::MountedFiles)
                .filter(|_| aspects.is_some());
            let mut files = drifted.into_iter().flat_map(|(_, drift)| drift.describe());
            if is_upgraded {
                set_config(self, lane);
                let action = Action::UpgradeControlPlane {
                    first: std::mem::take(&mut first),
                };
                self.disrupt(
                    lane,
                    action,
                    files
                        .by_ref()
                        .chain(change::outdated_components(desired, diff.node))
                        .collect(),
                );
                if !self.lanes[lane].change.programs
                    && is_guarded(desired, diff.node, Unfinished::ControlPlane)
                {
                    self.stage(lane, Action::Probe(ProbeAfter::Change), Vec::new());
                }
            }
            // Settings come before the drain, which needs controllers that work, unless only the switch can start the kubelet.
            let switches_first =
                self.lanes[lane].is_broken() || diff.node.is_midway(Unfinished::Programs);
            if switches_first {
                self.switch(lane);
            }
            if let Some(aspects) = aspects {
                let changes = aspects.iter().map(|aspect| match aspect.component() {
                    Some(component) => format!("restart {component}"),
                    None => format!(
                        "issue the {} again",
                        aspect.name().replace("-cert", " cert")
                    ),
                });
                let elections = aspects.iter().filter_map(|it| it.electing()).filter(|_| {
                    desired.has_standby_control_planes() && !diff.node.waives(Check::Probe)
                });
                let elections = elections.map(|it| {
                    format!("try its {it} as the leader, which restarts the one that leads")
                });
                self.disrupt(
                    lane,
                    Action::Reconfigure,
                    files.chain(changes).chain(elections).collect(),
                );
            }
            if !switches_first {
                self.switch(lane);
            }
            // Settings that no control plane has run with yet do not reach the cluster's configuration.
            set_config(self, lane);
        }
        if new_config.is_some() {
            self.plan.warnings.push(
                "the control planes' changed settings wait for a run that includes one of them"
                    .to_owned(),
            );
        }
    }

    fn roll_addons(&mut self, cluster: &ClusterState, control_plane: Option<usize>) {
        let desired = self.desired;
        let (images, former) = (
            change::addons(desired.lock),
            &desired.settings.record.addons,
        );
        let moves = self.lanes.iter().any(|lane| lane.change.control_plane)
            || cluster.version().as_ref() == Some(&desired.lock.kubernetes);
        if desired.settings.ours && moves && images != *former {
            // Their pods start anywhere, so every node must have the images: it is in this run, or was upgraded in another.
            let is_in_run = |name: &str| {
                self.lanes
                    .iter()
                    .any(|lane| lane.diff.node.name.as_str() == name)
            };
            let lacking = cluster.nodes.iter().filter(|object| {
                let was_upgraded = object.kubelet_version().as_ref()
                    == Some(&desired.lock.kubernetes)
                    && images.first() != former.first();
                !is_in_run(&object.name) && !was_upgraded
            });
            let lacking: Vec<_> = lacking.map(|object| &*object.name).collect();
            match control_plane.filter(|_| lacking.is_empty()) {
                Some(lane) => self.disrupt(
                    lane,
                    Action::UpgradeAddons,
                    images
                        .iter()
                        .filter(|image| !former.contains(image))
                        .cloned()
                        .collect(),
                ),
                None => self.plan.warnings.push(format!(
                    "kube-proxy and CoreDNS stay as they are until a run includes {}",
                    if lacking.is_empty() {
                        "a control plane".to_owned()
                    } else {
                        lacking.join(", ")
                    }
                )),
            }
        }
        let resumed = cluster
            .kube_proxy
            .clone()
            .filter(|_| cluster.kube_proxy_is_midway());
        if let (Some(live), Some(wanted)) = (
            &cluster.kube_proxy,
            change::kube_proxy_config(desired, cluster).or(resumed),
        ) {
            let step = self.plan.add(
                Task::OnCluster(ClusterAction::ConfigureKubeProxy),
                self.gate.iter().copied().map(Some),
            );
            self.plan.steps[step].details = diff::of_documents(live, &wanted);
            self.plan.steps[step]
                .details
                .push("restart kube-proxy, a node at a time".to_owned());
            self.plan.steps[step].disruptive = true;
            self.gate = vec![step];
        }
    }

    fn roll_workers(&mut self) {
        let is_out = |lane: &Lane| lane.diff.node.is_midway(Unfinished::Return);
        let mut workers = self.lanes(|lane| {
            !lane.diff.node.is_control_plane() && (lane.change.programs || is_out(lane))
        });
        workers.sort_by_key(|&lane| !is_out(&self.lanes[lane]));
        self.in_batches(workers, Self::switch);
    }

    /// A member that is not proven may have been broken by the change that `changing` are to get, so they wait for its probe.
    fn prove_others(&mut self, changing: &[usize]) {
        let desired = self.desired;
        let awaits_network = desired.addons.iter().any(|due| due.addon.pod_network);
        let is_doubtful = |lane: &Lane| {
            let node = lane.diff.node;
            desired.can_run_pods()
                && lane.entry.is_none()
                && (node.worked() || !awaits_network)
                && !node.facts().receipt.proven
                && !node.waives(Check::Probe)
        };
        for lane in self.lanes(is_doubtful) {
            if !changing.is_empty() && !changing.contains(&lane) {
                let step = self.lanes[lane].probe.unwrap_or_else(|| {
                    let last = self.lanes[lane].last;
                    let step = self.then(lane, Action::Probe(ProbeAfter::Change), &[]);
                    // Its own later steps may mend it, so they follow the probe even if that fails.
                    self.lanes[lane].last = last;
                    self.lanes[lane].after.push(step);
                    step
                });
                self.gate.push(step);
            }
        }
    }

    /// Control planes one at a time, and then workers a batch at a time. Each waits for those before it to succeed.
    pub(super) fn in_batches(&mut self, lanes: Vec<usize>, plan: impl Fn(&mut Self, usize)) {
        self.prove_others(&lanes);
        let (control_planes, workers): (Vec<_>, Vec<_>) = lanes
            .into_iter()
            .partition(|&lane| self.lanes[lane].diff.node.is_control_plane());
        for batch in control_planes
            .chunks(1)
            .chain(workers.chunks(self.desired.inventory.upgrade.batch.get()))
        {
            let (before, mut ends) = (self.gate.clone(), Vec::new());
            for &lane in batch {
                self.gate.clone_from(&before);
                plan(self, lane);
                ends.append(&mut self.gate);
            }
            self.gate = ends;
        }
    }

    /// Takes a node out of service, gives it the new programs, and returns it; or does what is left of that.
    fn switch(&mut self, lane: usize) {
        let Lane { diff, change, .. } = &self.lanes[lane];
        let (diff, switches, drains) = (*diff, change.programs, change.drains);
        if switches {
            self.hook(lane, DrainHook::BeforeDrain);
            let stay = drains && diff.node_pods.have_nowhere_to_go;
            // Pods cannot end where no kubelet runs.
            if drains && !stay && !self.lanes[lane].is_broken() {
                let step = self.stage(lane, Action::Drain, diff.node_pods.describe());
                self.plan.steps[step].disruptive = true;
                self.plan.steps[step].deletes = diff.node_pods.deletes();
            }
            let programs: Vec<_> = diff
                .findings
                .new_programs
                .iter()
                .filter_map(|path| path.strip_prefix("bin/"))
                .collect();
            let mut details = Vec::from_iter(
                (!programs.is_empty()).then(|| format!("replace {}", programs.join(", "))),
            );
            for name in [PartKind::Containerd, PartKind::Kubelet] {
                details.extend(
                    diff.drifted(name)
                        .into_iter()
                        .flat_map(|(part, drift)| diff::of_part(part, drift)),
                );
                let is_told = diff.drifted(name).is_some_and(|(_, drift)| drift.restarts);
                details.extend(
                    (diff.restarts_on_switch(name) && !is_told)
                        .then(|| format!("restart {name}.service")),
                );
            }
            if diff
                .findings
                .new_programs
                .iter()
                .any(|path| path.starts_with("cni/"))
            {
                details.push("replace the CNI plugins".to_owned());
            }
            details.extend(
                stay.then(|| "leave its pods running, as no other node can take them".to_owned()),
            );
            self.disrupt(lane, Action::Switch, details);
        }
        if switches || diff.node.is_midway(Unfinished::Return) {
            self.stage(lane, Action::Uncordon, Vec::new());
            self.hook(lane, DrainHook::AfterReturn);
        }
    }

    fn hook(&mut self, lane: usize, moment: DrainHook) {
        if moment.hook(&self.desired.inventory.upgrade).is_some() {
            self.stage(lane, Action::Hook(moment), Vec::new());
        }
    }

    pub(super) fn await_workers(&mut self) {
        let restarted = self.lanes(|lane| {
            let mut aspects = lane.change.settings.iter().flatten();
            aspects.any(|it| it.electing().is_none())
                && awaits_workers(self.desired, lane.diff.node)
        });
        if let Some(&lane) = restarted.last() {
            let needs = Vec::from_iter(
                restarted
                    .iter()
                    .map(|&it| self.lanes[it].last)
                    .chain(self.gate.iter().copied().map(Some)),
            );
            self.then(lane, Action::AwaitWorkers, &needs);
        }
    }

    pub(super) fn collect(&mut self) {
        let keep = self.desired.inventory.upgrade.keep;
        for lane in self.lanes(|lane| lane.diff.earlier_bundles.len() > keep) {
            let needs: Vec<_> = self.gate.iter().copied().map(Some).collect();
            let step = self.then(lane, Action::GarbageCollect, &needs);
            self.plan.steps[step].deletes = vec!["old bundles".to_owned()];
            let old = self.lanes[lane].diff.earlier_bundles[keep..].iter();
            self.plan.steps[step].details = old
                .map(|id| format!("delete the programs and images of bundle {}", id.short()))
                .collect();
        }
    }

    pub(super) fn take_over(&mut self) {
        self.gate = self.lanes.iter().filter_map(|lane| lane.last).collect();
        if !self.lanes.is_empty() {
            self.gate = vec![self.plan.add(
                Task::OnCluster(ClusterAction::RecordAdoption),
                self.gate.iter().copied().map(Some),
            )];
        }
        for lane in self.lanes(|_| true) {
            let diff = self.lanes[lane].diff;
            let flags = diff
                .node
                .adopted_config()
                .into_iter()
                .flat_map(|it| &it.kubelet_flags);
            let mut details: Vec<_> = flags
                .filter_map(|flag| flag.split('=').next())
                .map(|flag| format!("keep the kubelet's {flag}"))
                .collect();
            details.extend(render::system_changes(self.desired, diff.node));
            details.extend(
                [PartKind::Containerd, PartKind::Kubelet]
                    .into_iter()
                    .filter(|name| diff.part(*name).is_some())
                    .map(|name| format!("restart {name}.service")),
            );
            details.extend(diff.part(PartKind::Vip).map(|_| {
                "keep the VIP, in place of sealos's lvscare pod if it has one".to_owned()
            }));
            self.disrupt(lane, Action::TakeOver, details);
        }
    }
}

impl Lane<'_> {
    /// Whether its API server listens. One that does not goes first: it has nothing to lose, and the others cannot be spared
    /// before it is back.
    pub fn serves(&self) -> bool {
        self.diff.node.serves_api()
    }
}
