//! The steps of a removal, and what it leaves undone.

use super::target::{Target, stays};
use crate::{
    kube::{ClusterState, objects::KubeNode},
    model::HostId,
    plan::{
        graph::{Limit, Plan, Work},
        reroute::Reroute,
    },
};

pub enum Task<'a> {
    Drain(&'a Target<'a>),
    Reroute(&'a Reroute),
    LeaveEtcd(&'a Target<'a>),
    Clean(&'a Target<'a>, HostId),
    DeleteNode(&'a Target<'a>),
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        Some(match self {
            Self::Reroute(reroute) => reroute.name.clone(),
            Self::Drain(target)
            | Self::LeaveEtcd(target)
            | Self::Clean(target, _)
            | Self::DeleteNode(target) => target.name.clone(),
        })
    }

    fn limit(&self) -> Option<Limit> {
        matches!(self, Self::Reroute(_)).then_some(Limit::Join)
    }
}

pub fn plan<'a>(
    targets: &'a [Target<'a>],
    drained: &[&str],
    reroutes: &'a [Reroute],
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let to_drain = targets
        .iter()
        .filter(|target| drained.contains(&&*target.name));
    let drains: Vec<_> = to_drain
        .map(|target| Some(plan.add(Task::Drain(target), [])))
        .collect();
    let changed = reroutes
        .iter()
        .filter(|it| it.vip.is_some() || it.routes.is_some());
    let rerouted: Vec<_> = changed
        .map(|it| plan.add(Task::Reroute(it), drains.clone()))
        .collect();
    let mut last = None;
    for target in targets {
        let tasks = [
            (!target.members.is_empty()).then_some(Task::LeaveEtcd(target)),
            target
                .reached
                .filter(|_| target.needs_cleaning)
                .map(|host| Task::Clean(target, host)),
            target.object.map(|_| Task::DeleteNode(target)),
        ];
        for task in tasks.into_iter().flatten() {
            let step = plan.add(task, drains.iter().copied().chain([last]));
            if last.replace(step).is_none() {
                plan.steps[step].after = rerouted.clone();
            }
        }
    }
    for step in &mut plan.steps {
        step.disruptive = !matches!(step.task, Task::Reroute(_));
        step.deletes = deletions(&step.task);
        step.details = match step.task {
            Task::Drain(target) => target.lost_with_pods.clone(),
            Task::Clean(target, _) => target.erasures.clone(),
            Task::DeleteNode(target) => {
                let mut details = Vec::from_iter(
                    target
                        .volumes
                        .iter()
                        .map(|volume| format!("abandon {volume}")),
                );
                if !drained.contains(&&*target.name) {
                    details.push("it is not drained: its pods are deleted whatever their disruption budgets say".to_owned());
                    details.extend(target.lost_with_pods.iter().cloned());
                }
                details
            }
            Task::Reroute(_) | Task::LeaveEtcd(_) => Vec::new(),
        };
    }
    plan
}

fn deletions(task: &Task) -> Vec<String> {
    let with_pods = |target: &Target| {
        (!target.lost_with_pods.is_empty())
            .then_some("emptyDir data, or pods that nothing will start again")
    };
    let kinds = match task {
        Task::Drain(target) => vec![with_pods(target)],
        Task::Clean(..) => vec![Some(crate::plan::reset::ERASED)],
        Task::DeleteNode(target) => vec![
            Some("the Node"),
            with_pods(target),
            (!target.volumes.is_empty())
                .then_some("the cluster's access to local volumes, whose data stays"),
        ],
        Task::LeaveEtcd(_) => vec![Some("the etcd member")],
        Task::Reroute(_) => Vec::new(),
    };
    kinds.into_iter().flatten().map(str::to_owned).collect()
}

pub fn warnings(targets: &[Target], reroutes: &[Reroute], cluster: &ClusterState) -> Vec<String> {
    let mut warnings = Vec::new();
    for Target {
        name,
        listed,
        reached,
        ..
    } in targets
    {
        if reached.is_none() {
            warnings.push(format!(
                "{name} was not reached, so it is not cleaned, and cannot register if it comes back: then list it, and remove it again or apply"
            ));
        }
        if listed.is_some() {
            warnings.push(format!(
                "take {name} out of the inventory, or the next `kbundle apply` joins it again"
            ));
        }
    }
    let is_missed =
        |node: &&KubeNode| stays(node, targets) && !reroutes.iter().any(|it| it.name == node.name);
    let missed: Vec<_> = cluster
        .nodes
        .iter()
        .filter(is_missed)
        .map(|node| &*node.name)
        .collect();
    if !missed.is_empty() && targets.iter().any(|target| target.object.is_some()) {
        warnings.push(format!(
            "this run does not update the VIP and the pod routes of {}: the next `kbundle apply` that includes them does",
            missed.join(", ")
        ));
    }
    warnings
}
