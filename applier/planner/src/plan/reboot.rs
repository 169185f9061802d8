//! The plan of `reboot`: control planes one at a time, then workers in batches.

use std::time::{Duration, SystemTime};

use kbundle_bundles::Digest;
use kbundle_manifests::Check;
use kbundle_protocol::Unfinished;
use serde::{Deserialize, Serialize};

use super::{
    Limit, Plan, StepId, Work,
    apply::{self, Action, DrainHook, ProbeAfter},
};
use crate::{
    Problem,
    diff::NodeDiff,
    kube::objects::{KubeNode, full_name},
    model::{DesiredState, Node},
};

/// On a Node, until the run that reboots it has ended. It holds a [`Note`].
pub const ANNOTATION: &str = "kbundle/reboot";
/// After this, the same command is another round of patches and not a rerun.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);

/// A node has run the script.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Note {
    pub script: Option<Digest>,
    pub at: SystemTime,
    /// The boot in which it did.
    pub boot: String,
    /// The namespace and name of each pod that was ready there when it went down.
    pub stopped: Vec<(String, String)>,
    /// It is back in service.
    pub is_done: bool,
}

impl Note {
    pub fn on(object: &KubeNode) -> Option<Self> {
        serde_json::from_str(object.annotations.get(ANNOTATION)?).ok()
    }

    /// The one that an earlier run of the same command has left.
    pub fn of(node: &Node, script: Option<Digest>, now: SystemTime) -> Option<Self> {
        let note = Self::on(node.object?)?;
        let age = now
            .duration_since(note.at)
            .unwrap_or_else(|ahead| ahead.duration());
        let is_overtaken = note.is_done && node.is_midway(Unfinished::Return);
        (note.script == script && age < MEMORY && !is_overtaken).then_some(note)
    }
}

pub struct Target<'a> {
    pub diff: &'a NodeDiff<'a>,
    /// Its boot as the run begins.
    pub boot: String,
    pub note: Option<Note>,
}

impl Target<'_> {
    pub fn is_done(&self) -> bool {
        self.note.as_ref().is_some_and(|note| note.is_done)
    }

    fn has_rebooted(&self) -> bool {
        self.note
            .as_ref()
            .is_some_and(|note| note.boot != self.boot)
    }

    /// Such a node goes first, so that no other is out of service beside it.
    fn is_out(&self) -> bool {
        let node = self.diff.node;
        self.note.is_some()
            || node.is_midway(Unfinished::Return)
            || !node.worked()
            || (node.is_control_plane() && !node.serves_api())
    }
}

pub enum Task<'a> {
    /// As in an upgrade.
    Apply(apply::Task<'a>),
    Own(&'a Target<'a>, Phase),
    /// Takes the notes away.
    Finish,
}

#[derive(Clone, Copy)]
pub enum Phase {
    Gate,
    Drain,
    Script,
    Reboot,
    Return,
    Done,
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Apply(task) => task.host(),
            Self::Own(target, _) => Some(target.diff.node.name.to_string()),
            Self::Finish => None,
        }
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}

/// A node in the middle of another change might not come back.
pub fn blocker(node: &Node) -> Option<Problem> {
    let facts = node.facts();
    let mut unfinished = facts.receipt.unfinished.iter();
    let (cause, remedy) = if node.object.is_none() {
        (
            "the cluster has no Node for it",
            "run `kbundle apply` first",
        )
    } else if node.is_midway(Unfinished::Settings) {
        (
            "a change of its settings is unfinished",
            "run `kbundle apply`, and then this command again",
        )
    } else if unfinished.any(|it| *it != Unfinished::Return) {
        (
            "a change to it is unfinished",
            "run the command that began it again: `kbundle status` names it",
        )
    } else {
        return None;
    };
    Some(Problem::new(Check::Unfinished, cause, remedy).on(&node.name))
}

pub fn plan<'a>(
    desired: &DesiredState,
    targets: &'a [Target<'a>],
    has_script: bool,
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let (done, mut due): (Vec<_>, Vec<_>) = targets.iter().partition(|it| it.is_done());
    plan.warnings.extend(done.iter().map(|it| {
        format!(
            "{}: it was rebooted by a run that did not end, and is passed over",
            it.diff.node.name
        )
    }));
    // Pods that stay may be each other's replicas.
    let goes_alone =
        |it: &Target| it.diff.node.is_control_plane() || !it.diff.node_pods.staying.is_empty();
    let stage = |it: &Target| {
        (
            !it.is_out(),
            !it.diff.node.is_control_plane(),
            goes_alone(it),
        )
    };
    due.sort_by_key(|it| stage(it));
    let mut gate = Vec::new();
    for alike in due.chunk_by(|one, other| stage(one) == stage(other)) {
        let size = match goes_alone(alike[0]) {
            true => 1,
            false => desired.inventory.upgrade.batch.get(),
        };
        for batch in alike.chunks(size) {
            let turn = |&target| take_turn(&mut plan, desired, target, has_script, &gate);
            gate = batch.iter().flat_map(turn).collect();
        }
    }
    if !targets.is_empty() {
        plan.add(Task::Finish, gate.into_iter().map(Some));
    }
    plan
}

/// Adds one node's steps after `gate`, and gives the last.
fn take_turn<'a>(
    plan: &mut Plan<Task<'a>>,
    desired: &DesiredState,
    target: &'a Target<'a>,
    has_script: bool,
    gate: &[StepId],
) -> Vec<StepId> {
    let (diff, node) = (target.diff, target.diff.node);
    let mut last = gate.to_vec();
    // A step with details interrupts something.
    let mut then = |task, details: Option<Vec<String>>| {
        let drains = matches!(task, Task::Own(_, Phase::Drain));
        let step = plan.add(task, last.iter().copied().map(Some));
        if drains {
            plan.steps[step].deletes = diff.node_pods.deletes();
        }
        plan.steps[step].disruptive = details.is_some();
        plan.steps[step].details = details.unwrap_or_default();
        last = vec![step];
    };
    let usual = |action| Task::Apply(apply::Task::OnHost(diff, action));
    let hook = |moment: DrainHook| {
        moment
            .hook(&desired.inventory.upgrade)
            .map(|_| usual(Action::Hook(moment)))
    };

    if !target.has_rebooted() {
        if node.is_control_plane() {
            then(Task::Own(target, Phase::Gate), None);
        }
        hook(DrainHook::BeforeDrain)
            .into_iter()
            .for_each(|task| then(task, None));
        // Pods cannot end where no kubelet runs.
        let drains = node.worked() && !diff.node_pods.have_nowhere_to_go;
        if drains {
            then(
                Task::Own(target, Phase::Drain),
                Some(diff.node_pods.losses()),
            );
        }
        if has_script && target.note.is_none() {
            then(Task::Own(target, Phase::Script), Some(Vec::new()));
        }
        then(
            Task::Own(target, Phase::Reboot),
            Some(outages(desired, diff, drains)),
        );
    }
    then(Task::Own(target, Phase::Return), None);
    if desired.can_run_pods() {
        then(usual(Action::Probe(ProbeAfter::Change)), None);
    }
    then(usual(Action::Uncordon), None);
    hook(DrainHook::AfterReturn)
        .into_iter()
        .for_each(|task| then(task, None));
    then(Task::Own(target, Phase::Done), None);
    last
}

/// What stops while the node is away.
fn outages(desired: &DesiredState, diff: &NodeDiff, is_drained: bool) -> Vec<String> {
    let (node, pods) = (diff.node, &diff.node_pods);
    let undrained = pods.leaving.iter().filter(|_| !is_drained);
    let stop = |pod| format!("stop {} until the node is back", full_name(pod));
    let mut lines = Vec::from_iter(pods.staying.iter().chain(undrained).map(stop));
    let members = desired.cluster.and_then(|it| it.etcd.as_deref());
    let voters = Vec::from_iter(members.into_iter().flatten().filter(|it| !it.is_learner));
    let is_indispensable = voters.len() < 3 && voters.iter().any(|it| it.is_at(node.ip()));
    let serves_too =
        |other: &Node| other.id() != node.id() && other.is_control_plane() && other.serves_api();
    if is_indispensable || (node.is_control_plane() && !desired.nodes.iter().any(serves_too)) {
        lines.push("stop the API until the node is back: the cluster cannot spare it".to_owned());
    }
    if node.config().address.is_none() {
        lines.push(
            "end this run, as kbundle runs there: run the same command again afterwards".to_owned(),
        );
    }
    lines
}
