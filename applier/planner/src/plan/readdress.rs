//! The plans of `readdress`: the first moves the hosts, and needs no API. The second settles them in the cluster.

use kbundle_bundles::Digest;
use kbundle_manifests::Check;
use kbundle_protocol::PartKind;

use super::{
    Limit, Plan, Work,
    apply::{self, Action, ProbeAfter},
};
use crate::{diff::NodeDiff, model::DesiredState, render::joined};

pub enum Task<'a> {
    /// As in `apply`.
    Apply(apply::Task<'a>),
    Own(&'a NodeDiff<'a>, Phase),
    /// Backs every member up, and fetches the latest data.
    Collect,
    /// Makes room in etcd if it is out of quota, since the Nodes must be written.
    Relieve,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    CheckRestorer,
    Mark,
    /// Tells a working etcd where the member will be.
    Announce,
    Stop,
    /// Gives it the collected data, as one of the members at their new addresses.
    RestoreEtcd,
    Move,
    Start,
    AwaitApi,
    Await,
    RestartDaemons,
    Finish,
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Apply(task) => task.host(),
            Self::Own(diff, _) => Some(diff.node.name.to_string()),
            Self::Collect | Self::Relieve => None,
        }
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}

fn usual<'a>(diff: &'a NodeDiff<'a>, action: Action<'a>) -> Task<'a> {
    Task::Apply(apply::Task::OnHost(diff, action))
}

/// Adds tasks that follow one another, and returns the last.
fn chain<'a>(
    plan: &mut Plan<Task<'a>>,
    needs: &[Option<usize>],
    tasks: impl IntoIterator<Item = Task<'a>>,
) -> Vec<Option<usize>> {
    tasks.into_iter().fold(needs.to_vec(), |needs, task| {
        vec![Some(plan.add(task, needs))]
    })
}

fn configure<'a>(diff: &'a NodeDiff<'a>, kinds: &'a [PartKind]) -> impl Iterator<Item = Task<'a>> {
    kinds
        .iter()
        .filter_map(move |&kind| Some(usual(diff, Action::Configure(diff.drifted(kind)?.0))))
}

/// With `restores_etcd`, etcd's members cannot find each other, so all start again from the latest data that any has.
pub fn moves<'a>(diffs: &'a [NodeDiff<'a>], restores_etcd: bool) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let own =
        |diff, phases: &'static [Phase]| phases.iter().map(move |&phase| Task::Own(diff, phase));
    let takes_part = |diff: &&NodeDiff| {
        diff.node.host.is_moving() || (restores_etcd && diff.node.is_control_plane())
    };
    let (mut control_planes, workers): (Vec<_>, Vec<_>) = diffs
        .iter()
        .filter(takes_part)
        .partition(|it| it.node.is_control_plane());
    // Those that are down have nothing to lose.
    control_planes.sort_by_key(|it| {
        it.node.serves_api()
            && it
                .node
                .host
                .former_ips()
                .iter()
                .all(|&ip| it.node.host.has_address(ip))
    });
    let all = |plan: &mut Plan<Task<'a>>,
               diffs: &[&'a NodeDiff<'a>],
               needs: &[Option<usize>],
               phases| match diffs {
        [] => needs.to_vec(),
        _ => Vec::from_iter(
            diffs
                .iter()
                .flat_map(|&diff| chain(plan, needs, own(diff, phases))),
        ),
    };
    let restoring = if restores_etcd {
        &control_planes[..]
    } else {
        &[]
    };
    let checked = all(&mut plan, restoring, &[], &[Phase::CheckRestorer]);
    let mut gate = all(
        &mut plan,
        &[&control_planes[..], &workers].concat(),
        &checked,
        &[Phase::Mark],
    );
    if restores_etcd {
        gate = all(&mut plan, &control_planes, &gate, &[Phase::Stop]);
        gate = chain(&mut plan, &gate, [Task::Collect]);
        // None can start, not even at a boot, before all have the data. So a quorum shows that they do.
        for phases in [&[Phase::RestoreEtcd], &[Phase::Move], &[Phase::Start]] {
            gate = all(&mut plan, &control_planes, &gate, phases);
        }
        gate = all(&mut plan, &control_planes, &gate, &[Phase::AwaitApi]);
    } else {
        for &diff in &control_planes {
            gate = chain(
                &mut plan,
                &gate,
                own(
                    diff,
                    &[
                        Phase::Announce,
                        Phase::Stop,
                        Phase::Move,
                        Phase::Start,
                        Phase::AwaitApi,
                    ],
                ),
            );
        }
    }
    if diffs.iter().any(|it| it.node.facts().etcd.is_some()) {
        gate = chain(&mut plan, &gate, [Task::Relieve]);
    }
    gate = all(&mut plan, &control_planes, &gate, &[Phase::Await]);
    for diff in diffs.iter().filter(|it| !it.node.is_control_plane()) {
        let (moving, vip) = (
            diff.node.host.is_moving(),
            configure(diff, &[PartKind::Vip]),
        );
        let (before, after) = (
            own(diff, &[Phase::Move]),
            own(diff, &[Phase::Start, Phase::Await]),
        );
        chain(
            &mut plan,
            &gate,
            before
                .filter(|_| moving)
                .chain(vip)
                .chain(after.filter(|_| moving)),
        );
    }
    for step in &mut plan.steps {
        if let Task::Own(diff, phase) = step.task {
            step.disruptive = matches!(phase, Phase::Stop | Phase::Start);
            let former = diff.node.host.former_ips();
            if phase == Phase::Move && !former.is_empty() {
                step.details
                    .push(format!("{} → {}", joined(&former), joined(&diff.node.ips)));
            }
        }
    }
    plan.warnings.push("afterwards the moved nodes' DaemonSet pods on the host's network restart, and every node gets routes and is probed".to_owned());
    plan
}

/// Only the nodes of `bundle` are known to have the probe's image.
pub fn settles<'a>(
    desired: &DesiredState,
    diffs: &'a [NodeDiff<'a>],
    bundle: Digest,
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let has_network = desired.settings.has_default_network();
    let moved = || diffs.iter().filter(|it| it.node.host.is_moving());
    // One that stays where it is may be waiting for the rest of a restore.
    let must_work = |diff: &NodeDiff| {
        desired.can_run_pods() && (diff.node.host.is_moving() || diff.node.worked())
    };
    let (mut noted, mut routed) = (Vec::new(), Vec::new());
    for diff in diffs {
        let is_moving = diff.node.host.is_moving();
        // The probes need CoreDNS, which may be waiting on a node that an unfinished restore has left without a network.
        let needs_network =
            has_network && (is_moving || diff.drifted(PartKind::PodNetwork).is_some());
        let network = needs_network.then(|| usual(diff, Action::PodNetwork));
        let restart = is_moving.then_some(Task::Own(diff, Phase::RestartDaemons));
        noted.extend(chain(&mut plan, &[], network.into_iter().chain(restart)));
    }
    for diff in diffs {
        let routes = has_network.then(|| usual(diff, Action::PodRoutes));
        let kinds: &[_] = if diff.node.host.is_moving() {
            &[PartKind::System, PartKind::ApiName]
        } else {
            &[]
        };
        let ready = must_work(diff).then(|| usual(diff, Action::AwaitReady));
        routed.extend(chain(
            &mut plan,
            &noted,
            routes
                .into_iter()
                .chain(configure(diff, kinds))
                .chain(ready),
        ));
    }
    let probed = diffs.iter().filter(|it| {
        must_work(it)
            && !it.node.waives(Check::Probe)
            && it.node.facts().receipt.bundle == Some(bundle)
    });
    routed.extend(Vec::from_iter(probed.map(|diff| {
        Some(plan.add(usual(diff, Action::Probe(ProbeAfter::Run)), routed.clone()))
    })));
    // Kubelets whose certificates had expired were given tokens.
    if moved().next().is_some() && desired.cluster.is_some_and(|it| it.has_leftovers) {
        let revoke = apply::Task::OnCluster(apply::ClusterAction::Revoke);
        routed.push(Some(plan.add(Task::Apply(revoke), [])));
    }
    for diff in moved() {
        plan.add(Task::Own(diff, Phase::Finish), routed.clone());
    }
    plan
}
