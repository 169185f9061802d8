//! The steps that change a working cluster: control planes one at a time, then add-ons, then workers in batches.
//!
//! Each stage needs the one before, so a failure stops the rollout and leaves a cluster that the next run resumes.

use kbundle_manifests::inventory::API_PORT;
use kbundle_protocol::Unfinished;

use super::{
    Action, ClusterAction, Moment, Task,
    planner::{Lane, Planner},
};
use crate::{
    change,
    cluster::ClusterState,
    render::{self, diff, overlay::Overlay},
    steps::StepId,
};

impl<'a> Planner<'a> {
    pub(super) fn lay(&mut self, lane: usize) {
        let host = self.lanes[lane].host;
        // Importing takes a containerd that runs, and the one that it was switching to may not.
        if host.node.is_midway(Unfinished::Programs) && !host.findings.missing_images.is_empty() {
            self.then(lane, Action::GoBack, &[]);
        }
        if !host.findings.programs_laid {
            self.then(lane, Action::Lay, &[]);
        }
    }

    pub(super) fn roll_out(&mut self) {
        let Some(cluster) = self.site.cluster else {
            return;
        };
        let planned = self.plan.steps.len();
        // Nothing that works is touched until every member has all that it will need.
        self.gate = self
            .lanes
            .iter()
            .filter(|lane| lane.entry.is_none())
            .filter_map(|lane| lane.last)
            .collect();

        let mut control_planes =
            self.lanes(|lane| lane.entry.is_none() && lane.host.node.is_control_plane());
        control_planes.sort_by_key(|&lane| {
            (
                self.lanes[lane].serves(),
                self.lanes[lane]
                    .host
                    .node
                    .facts
                    .receipt
                    .unfinished
                    .is_empty(),
            )
        });
        self.roll_control_planes(cluster, &control_planes);
        self.roll_addons(cluster, control_planes.first().copied());
        self.roll_workers();
        if self.plan.steps.len() == planned {
            self.gate.clear();
        }
    }

    /// A step that needs the stage before, and is a stage itself.
    fn stage(&mut self, lane: usize, action: Action<'a>, details: Vec<String>) -> StepId {
        let needs: Vec<_> = self.gate.iter().copied().map(Some).collect();
        let step = self.then(lane, action, &needs);
        self.plan.steps[step].details = details;
        self.gate = vec![step];
        step
    }

    fn disrupt(&mut self, lane: usize, action: Action<'a>, details: Vec<String>) {
        let step = self.stage(lane, action, details);
        self.plan.steps[step].disruptive = true;
    }

    fn roll_control_planes(&mut self, cluster: &ClusterState, lanes: &[usize]) {
        let site = self.site;
        let upgrades = lanes
            .iter()
            .any(|&lane| self.lanes[lane].change.control_plane);
        let config = change::cluster_config(site, cluster, upgrades);
        let differs = config != cluster.config
            || Overlay::wanted(site).cluster != site.settings.record.applied.cluster;
        let mut new_config =
            (site.settings.ours && differs).then(|| diff::of_documents(&cluster.config, &config));
        let mut set_config = |planner: &mut Self, lane| {
            if let Some(details) = new_config.take() {
                planner.stage(lane, Action::SetConfig { upgrades }, details);
            }
        };
        let is_resumed = |lane: &usize| {
            self.lanes[*lane]
                .host
                .node
                .is_midway(Unfinished::ControlPlane)
        };
        // The snapshot that counts is the one from before the first attempt.
        let saves = upgrades && cluster.etcd.is_some() && !lanes.iter().any(is_resumed);
        let mut first = cluster.version().as_ref() != Some(&site.lock.kubernetes)
            || lanes.iter().any(is_resumed);
        if let Some(&lane) = lanes
            .iter()
            .find(|&&lane| self.lanes[lane].serves())
            .filter(|_| saves)
        {
            self.stage(lane, Action::Snapshot, Vec::new());
        }
        for &lane in lanes {
            let Lane { host, change, .. } = &self.lanes[lane];
            let (host, is_upgraded, aspects) =
                (*host, change.control_plane, change.settings.clone());
            if is_upgraded {
                set_config(self, lane);
                let action = Action::UpgradeControlPlane {
                    first: std::mem::take(&mut first),
                };
                self.disrupt(lane, action, change::outdated_components(site, host.node));
            }
            self.switch(lane);
            if let Some(aspects) = aspects {
                let files = host
                    .drifted(render::MOUNTED_FILES)
                    .into_iter()
                    .flat_map(|(_, drift)| drift.reasons.clone());
                let changes = aspects.iter().map(|aspect| match aspect.component() {
                    Some(component) => format!("restart {component}"),
                    None => format!(
                        "issue the {} again",
                        aspect.name().replace("-cert", " cert")
                    ),
                });
                self.disrupt(lane, Action::Reconfigure, files.chain(changes).collect());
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
        let site = self.site;
        let (images, former) = (change::addons(site.lock), &site.settings.record.addons);
        let moves = self.lanes.iter().any(|lane| lane.change.control_plane)
            || cluster.version().as_ref() == Some(&site.lock.kubernetes);
        if site.settings.ours && moves && images != *former {
            // Their pods start anywhere, so every node must have the images: it is in this run, or was upgraded in another.
            let is_in_run = |name: &str| {
                self.lanes
                    .iter()
                    .any(|lane| lane.host.node.name.as_str() == name)
            };
            let lacking = cluster.nodes.iter().filter(|object| {
                let was_upgraded = object.kubelet_version().as_ref() == Some(&site.lock.kubernetes)
                    && images.first() != former.first();
                !is_in_run(&object.metadata.name) && !was_upgraded
            });
            let lacking: Vec<_> = lacking.map(|object| &*object.metadata.name).collect();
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
        if let (Some(live), Some(wanted)) = (
            &cluster.kube_proxy,
            change::kube_proxy_config(site, cluster),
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
        let is_out = |lane: &Lane| lane.host.node.is_midway(Unfinished::Return);
        let mut workers = self.lanes(|lane| {
            !lane.host.node.is_control_plane() && (lane.change.programs || is_out(lane))
        });
        workers.sort_by_key(|&lane| !is_out(&self.lanes[lane]));
        for batch in workers.chunks(self.site.inventory.upgrade.batch.get()) {
            let (before, mut ends) = (self.gate.clone(), Vec::new());
            for &lane in batch {
                self.gate.clone_from(&before);
                self.switch(lane);
                ends.append(&mut self.gate);
            }
            self.gate = ends;
        }
    }

    /// Takes a node out of service, gives it the new programs, and returns it; or does what is left of that.
    fn switch(&mut self, lane: usize) {
        let Lane { host, change, .. } = &self.lanes[lane];
        let (host, switches) = (*host, change.programs);
        if switches {
            self.hook(lane, Moment::BeforeDrain);
            // Pods have nowhere to go from the only node, and cannot end where no kubelet runs.
            if self
                .site
                .cluster
                .is_some_and(|cluster| cluster.nodes.len() > 1)
                && !self.lanes[lane].is_broken()
            {
                let lost = host
                    .bare_pods
                    .iter()
                    .map(|pod| format!("end {pod}, which nothing will start again"));
                self.disrupt(lane, Action::Drain, lost.collect());
            }
            let programs: Vec<_> = host
                .findings
                .new_programs
                .iter()
                .filter_map(|path| path.strip_prefix("bin/"))
                .collect();
            let mut details = Vec::from_iter(
                (!programs.is_empty()).then(|| format!("replace {}", programs.join(", "))),
            );
            for name in [render::CONTAINERD, render::KUBELET] {
                details.extend(
                    host.drifted(name)
                        .into_iter()
                        .flat_map(|(part, drift)| diff::of_part(part, drift)),
                );
                let restart = format!("restart {name}.service");
                details.extend(
                    (host.restarts_on_switch(name) && !details.contains(&restart))
                        .then_some(restart),
                );
            }
            self.disrupt(lane, Action::Switch, details);
        }
        if switches || host.node.is_midway(Unfinished::Return) {
            self.stage(lane, Action::Uncordon, Vec::new());
            self.hook(lane, Moment::AfterReturn);
        }
    }

    fn hook(&mut self, lane: usize, moment: Moment) {
        if moment.hook(&self.site.inventory.upgrade).is_some() {
            self.stage(lane, Action::Hook(moment), Vec::new());
        }
    }

    pub(super) fn collect(&mut self) {
        let keep = self.site.inventory.upgrade.keep;
        for lane in self.lanes(|lane| lane.host.earlier_bundles > keep) {
            let needs: Vec<_> = self.gate.iter().copied().map(Some).collect();
            self.then(lane, Action::Collect, &needs);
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
            let host = self.lanes[lane].host;
            let flags = host
                .node
                .inheritance()
                .into_iter()
                .flat_map(|it| &it.kubelet_flags);
            let mut details: Vec<_> = flags
                .filter_map(|flag| flag.split('=').next())
                .map(|flag| format!("keep the kubelet's {flag}"))
                .collect();
            details.extend(render::system_changes(self.site, host.node));
            details.extend(
                [render::CONTAINERD, render::KUBELET]
                    .into_iter()
                    .filter(|name| host.part(name).is_some())
                    .map(|name| format!("restart {name}.service")),
            );
            details.extend(host.part(render::VIP).map(|_| {
                "keep the VIP, in place of sealos's lvscare pod if it has one".to_owned()
            }));
            self.disrupt(lane, Action::TakeOver, details);
        }
    }
}

impl Lane<'_> {
    /// A control plane that does not goes first: it has nothing to lose, and the others cannot be spared before it is back.
    pub fn serves(&self) -> bool {
        let facts = self.host.node.facts;
        facts.listening_ports.contains(
            &facts
                .kubernetes
                .api_server
                .map_or(API_PORT, |address| address.port()),
        )
    }
}
