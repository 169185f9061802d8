//! Decides which steps a run takes, and what each waits for.

use kbundle_bundles::When;
use kbundle_manifests::Check;
use kbundle_protocol::{Difference, Drift, Entry, PartKind};

use super::{
    action::{Action, ProbeAfter},
    task::{ClusterAction, Task},
};
use crate::{
    diff::{NodeDiff, change::Change},
    kube::objects::KubeNode,
    model::{DesiredState, JoinState},
    plan::graph::{Plan, StepId},
    render::{self, diff, labels_and_taints},
};

pub struct Planner<'a> {
    pub desired: &'a DesiredState<'a>,
    pub plan: Plan<Task<'a>>,
    /// The init node first: everything else waits for it.
    pub lanes: Vec<Lane<'a>>,
    pub init: Option<StepId>,
    pub safeguards: Option<StepId>,
    /// The wait for CoreDNS.
    pub dns: Option<StepId>,
    /// A step may break the pods of every node.
    pub changes_all: bool,
    token: Option<StepId>,
    /// The steps that wait for broken kubelets to return. Working nodes restart only after these, as the change may be what broke them.
    pub(super) mended: Vec<StepId>,
    /// What the next stage of a rollout waits for.
    pub gate: Vec<StepId>,
    /// What every change to a host waits for.
    pub clearance: Option<StepId>,
    /// The add-on without which no node turns ready.
    pub network: Option<StepId>,
}

/// A host's steps follow one another.
pub struct Lane<'a> {
    pub diff: &'a NodeDiff<'a>,
    pub change: Change,
    /// How it enters the cluster, unless it is a member.
    pub entry: Option<Entry>,
    pub last: Option<StepId>,
    /// A step that must succeed before this lane's next one, besides the last.
    pub also_needed: Option<StepId>,
    /// Steps that must end, well or not, before this lane's next one.
    pub after: Vec<StepId>,
    pub(super) delivery: Option<StepId>,
    /// The last of its steps so far that includes a probe.
    pub probe: Option<StepId>,
    /// Its last probe comes after the add-ons, which may mend or break its pods.
    pub is_probed_last: bool,
    /// One of its steps may break its pods.
    pub is_changed: bool,
}

impl<'a> Planner<'a> {
    pub fn new(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Self {
        let lane = |diff: &'a NodeDiff<'a>| Lane {
            diff,
            entry: (diff.node.join_state != JoinState::Member).then(|| desired.entry(diff.node)),
            change: Change::of(desired, diff),
            last: None,
            also_needed: None,
            after: Vec::new(),
            delivery: None,
            probe: None,
            is_probed_last: false,
            is_changed: false,
        };
        let mut lanes: Vec<_> = diffs.iter().map(lane).collect();
        // A half-joined control plane goes before fresh ones, which would remove its etcd learner.
        lanes.sort_by_key(|lane| {
            (
                lane.entry != Some(Entry::Init),
                !lane.is_broken(),
                !lane.diff.node.is_control_plane(),
                !lane.is_prepared(),
            )
        });
        Self {
            desired,
            plan: Plan::default(),
            lanes,
            init: None,
            safeguards: None,
            dns: None,
            changes_all: false,
            token: None,
            mended: Vec::new(),
            gate: Vec::new(),
            clearance: None,
            network: None,
        }
    }

    pub fn lanes(&self, filter: impl Fn(&Lane) -> bool) -> Vec<usize> {
        (0..self.lanes.len())
            .filter(|&lane| filter(&self.lanes[lane]))
            .collect()
    }

    /// A step on the cluster that waits for every member's steps so far, and that the next stage waits for.
    pub fn after_members(&mut self, action: ClusterAction) -> StepId {
        let members = self
            .lanes
            .iter()
            .filter(|lane| lane.entry.is_none())
            .map(|lane| lane.last);
        let needs = Vec::from_iter(members.chain(self.gate.iter().copied().map(Some)));
        let id = self.plan.add(Task::OnCluster(action), needs);
        self.gate.push(id);
        id
    }

    pub fn then(&mut self, lane: usize, action: Action<'a>, needs: &[Option<StepId>]) -> StepId {
        let lane = &mut self.lanes[lane];
        lane.is_changed |= action.may_break_pods();
        let earlier = [lane.last, lane.also_needed.take(), self.clearance];
        let needs = needs.iter().copied().chain(earlier);
        let step = self.plan.add(Task::OnHost(lane.diff, action), needs);
        self.plan.steps[step].after = std::mem::take(&mut lane.after);
        if matches!(
            action,
            Action::Probe(_) | Action::Switch | Action::Reconfigure
        ) {
            lane.probe = Some(step);
        }
        *lane.last.insert(step)
    }

    pub(super) fn configure(&mut self, lane: usize, name: PartKind, needs: &[Option<StepId>]) {
        let diff = self.lanes[lane].diff;
        let resumes = name
            .restart()
            .is_some_and(|change| diff.node.is_midway(change));
        let undrifted = Drift {
            restarts: true,
            ..Drift::default()
        };
        if let Some((part, drift)) = diff
            .drifted(name)
            .or(diff.part(name).zip(resumes.then_some(&undrifted)))
        {
            let step = self.then(lane, Action::Configure(part), needs);
            let works = self.lanes[lane].entry.is_none() && !self.lanes[lane].is_broken();
            self.plan.steps[step].details = match self.lanes[lane].entry {
                None if name != PartKind::PodRoutes => diff::of_part(part, drift),
                _ => drift.describe(),
            };
            let creations = drift
                .differences
                .iter()
                .filter(|it| matches!(it, Difference::Create(_)));
            self.plan.steps[step].routine = creations.map(ToString::to_string).collect();
            if works && drift.restarts && name.restart().is_some() {
                self.plan.steps[step].disruptive = true;
                self.plan.steps[step].needs.extend(&self.mended);
            }
            self.plan.steps[step].disruptive |=
                works && render::vip::lvscare_change(part, drift).is_some();
            if matches!(name, PartKind::Fapolicyd | PartKind::Firewalld) {
                self.plan.steps[step].disruptive = true;
                self.plan.steps[step]
                    .details
                    .extend(render::guards::effects(self.desired, diff.node, name));
            }
            if name == PartKind::System {
                self.plan.steps[step]
                    .details
                    .extend(render::system_changes(self.desired, diff.node));
            }
        }
    }

    pub fn create_cluster(&mut self) {
        for lane in self.lanes(|lane| lane.entry == Some(Entry::Init)) {
            if !self.lanes[lane].is_prepared() {
                self.then(lane, Action::PrepareInit, &[]);
            }
            self.init = Some(self.then(lane, Action::Init, &[]));
        }
        if self
            .lanes
            .iter()
            .any(|lane| lane.entry.is_some_and(|entry| entry != Entry::Init))
        {
            self.token = Some(
                self.plan.add(
                    Task::OnCluster(ClusterAction::IssueToken),
                    self.gate
                        .iter()
                        .copied()
                        .map(Some)
                        .chain([self.init, self.clearance]),
                ),
            );
        }
    }

    pub fn join_control_planes(&mut self) {
        let joining = self.lanes(|lane| lane.entry == Some(Entry::ControlPlaneJoin));
        let unprepared = joining.iter().any(|&lane| !self.lanes[lane].is_prepared());
        let upload = unprepared.then(|| {
            self.plan.add(
                Task::OnCluster(ClusterAction::UploadCertificates),
                [self.token],
            )
        });
        // etcd adds no member while it counts one that is gone for good.
        let forgotten: Vec<_> = joining
            .iter()
            .filter_map(|&lane| self.forget(lane))
            .collect();
        let mut resumed = Vec::new();
        for lane in joining {
            let is_prepared = self.lanes[lane].is_prepared();
            if !is_prepared {
                self.then(lane, Action::PrepareControlPlane, &[upload]);
            }
            let etcd = self.then(lane, Action::JoinEtcd, &[self.token]);
            self.plan.steps[etcd].after = [&forgotten[..], &resumed].concat();
            resumed.extend(is_prepared.then_some(etcd));
            self.then(lane, Action::FinishControlPlane, &[]);
        }
    }

    pub fn join_workers(&mut self) {
        for lane in self.lanes(|lane| !lane.diff.node.is_control_plane()) {
            self.configure(lane, PartKind::Vip, &[self.init]);
            if self.lanes[lane].entry.is_some() {
                self.forget(lane);
                self.then(lane, Action::JoinWorker, &[self.token]);
            }
        }
    }

    fn forget(&mut self, lane: usize) -> Option<StepId> {
        let node = self.lanes[lane].diff.node;
        let in_etcd = self.desired.is_in_etcd(node);
        (!self.lanes[lane].is_prepared() && (node.object.is_some() || in_etcd)).then(|| {
            let step = self.then(lane, Action::Forget, &[]);
            self.plan.steps[step].deletes =
                vec!["the old Node and any etcd member of a host that joins again".to_owned()];
            step
        })
    }

    pub fn revoke_credentials(&mut self) {
        let joins: Vec<_> = self
            .lanes
            .iter()
            .filter(|lane| lane.entry.is_some())
            .filter_map(|lane| lane.last)
            .collect();
        if !joins.is_empty()
            || self
                .desired
                .cluster
                .is_some_and(|cluster| cluster.has_leftovers)
        {
            let is_credential = |id: &StepId| {
                matches!(
                    self.plan.steps[*id].task,
                    Task::OnCluster(ClusterAction::IssueToken | ClusterAction::UploadCertificates)
                )
            };
            let after = (0..self.plan.steps.len())
                .filter(is_credential)
                .chain(joins)
                .collect();
            let step = self
                .plan
                .add(Task::OnCluster(ClusterAction::Revoke), [self.init]);
            self.plan.steps[step].after = after;
        }
    }

    /// Plans pod networks, labels, taints and routes. With `all_routes`, also on the members whose routes only differ.
    pub fn settle_nodes(&mut self, all_routes: bool) {
        let has_network = self.desired.settings.has_default_network();
        let mut new_ranges = Vec::new();
        for lane in self.lanes(|_| true) {
            let Lane { diff, entry, .. } = self.lanes[lane];
            let node = diff.node;
            let has_range = entry.is_none()
                && node
                    .object
                    .is_some_and(|object| !object.pod_cidrs.is_empty());
            if has_network && !has_range {
                new_ranges.push(self.then(lane, Action::PodNetwork, &[]));
            }
            if diff
                .drifted(PartKind::RootKubeconfig)
                .is_some_and(|(_, drift)| drift.foreign.is_empty())
            {
                self.configure(lane, PartKind::RootKubeconfig, &[]);
            }
            let blank = Default::default();
            let object = node.object.filter(|_| entry.is_none()).unwrap_or(&blank);
            if let Some(update) = labels_and_taints::update(self.desired, node, object) {
                let step = self.then(lane, Action::SetLabelsAndTaints, &[]);
                self.plan.steps[step].disruptive = entry.is_none() && update.evicts;
                self.plan.steps[step].details = update.changes;
            }
        }
        for lane in self.lanes(|lane| {
            has_network
                && (!new_ranges.is_empty()
                    || (all_routes && lane.diff.drifted(PartKind::PodRoutes).is_some()))
        }) {
            let step = self.then(lane, Action::PodRoutes, &[]);
            self.plan.steps[step].after.extend(&new_ranges);
        }
    }

    pub fn await_nodes(&mut self, addons_follow: bool) {
        let has_network = self.desired.can_run_pods();
        // A Corefile is otherwise judged by the step that sets it.
        let revives_dns = self.needs_corefile()
            && self
                .desired
                .cluster
                .is_some_and(|it| it.dns_servers.is_empty());
        let changes_all = self.network.is_some() || self.changes_all || revives_dns;
        for lane in self.lanes(|_| true) {
            let Lane {
                diff,
                entry,
                is_changed,
                ..
            } = self.lanes[lane];
            let (node, is_new) = (diff.node, entry.is_some());
            let is_ready = !is_new && node.object.is_some_and(|object| object.is_ready());
            // By a probe that failed, or by a removal that was cut off.
            let is_held = node.object.is_some_and(KubeNode::is_held);
            let is_unproven =
                is_new || is_changed || is_held || changes_all || !node.facts().receipt.proven;
            let hooks = Vec::from_iter(
                diff.artifacts
                    .extras
                    .hooks_due(node, When::AfterJoin)
                    .filter(|_| is_new),
            );
            let gate = self.gate.iter().copied().map(Some).filter(|_| !is_new);
            let needs = Vec::from_iter(gate.chain([self.network]));
            // Where the probe is waived, its step only lifts the cordon.
            let is_due = has_network && is_unproven && (is_held || !node.waives(Check::Probe));
            let is_put_off = is_due && addons_follow && !is_new && !is_held;
            self.lanes[lane].is_probed_last = is_put_off;
            let probe = (is_due && !is_put_off).then_some(Action::Probe(ProbeAfter::Run));
            let wait = (has_network && !is_ready).then_some(Action::AwaitReady);
            // The probe's pod starts while the Node turns ready, unless a hook must come between them.
            let actions = match hooks.is_empty() {
                true => vec![probe, wait],
                false => [wait]
                    .into_iter()
                    .chain(hooks.into_iter().map(|hook| Some(Action::SiteHook(hook))))
                    .chain([probe])
                    .collect(),
            };
            for action in actions.into_iter().flatten() {
                self.then(lane, action, &needs);
            }
        }
    }

    fn needs_corefile(&self) -> bool {
        let mut both = self
            .desired
            .cluster
            .iter()
            .zip(&self.desired.inventory.cluster.corefile);
        both.any(|(cluster, wanted)| cluster.needs_corefile(wanted))
    }

    pub fn await_dns(&mut self) {
        let (desired, ours) = (self.desired, self.desired.settings.ours);
        let mut corefile = None;
        if self.needs_corefile() {
            let step = self.plan.add(
                Task::OnCluster(ClusterAction::SetCorefile),
                [self.clearance],
            );
            self.plan.steps[step].disruptive = !desired.settings.is_created();
            self.plan.steps[step].needs.extend(&self.gate);
            corefile = Some(step);
        }
        let is_down = ours
            && desired
                .cluster
                .is_none_or(|cluster| !cluster.dns_is_ready());
        if desired.can_run_pods() && !self.lanes.is_empty() && (is_down || corefile.is_some()) {
            let step = self.plan.add(
                Task::OnCluster(ClusterAction::AwaitDns),
                [self.init, corefile, self.network],
            );
            self.plan.steps[step].after = self.lanes.iter().filter_map(|lane| lane.last).collect();
            self.dns = Some(step);
        }
    }
}

impl Lane<'_> {
    /// A member whose kubelet does not run. Its Node may well say Ready for a while.
    pub fn is_broken(&self) -> bool {
        self.entry.is_none() && !self.diff.node.host.kubelet_runs()
    }

    fn is_prepared(&self) -> bool {
        self.diff.node.is_prepared()
    }
}
