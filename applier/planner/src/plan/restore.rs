//! The plan of a restore's first half: one control plane starts from the backup, and the workers turn to it.

use super::{
    apply,
    graph::{Limit, Plan, Work},
    reroute::Reroute,
};
use crate::{
    diff::NodeDiff,
    model::{DesiredState, Node},
};

pub enum Task<'a> {
    /// One of the steps by which `apply` gets a host ready.
    Prepare(apply::Task<'a>),
    Upload(&'a Node<'a>),
    SetAside(&'a Node<'a>),
    PlaceFiles(&'a Node<'a>),
    RestoreEtcd(&'a Node<'a>),
    Start(&'a Node<'a>),
    Reconnect(&'a Reroute),
}

/// What the plan says of a backup.
#[derive(Default)]
pub struct Contents {
    /// What becomes of the cluster's data, in words.
    pub effect: String,
    pub has_mounted_files: bool,
    /// It may have roles that have been revoked since.
    pub is_from_the_past: bool,
}

/// Plans a restore's first half. Transfers come first, so that a full disk fails before anything is stopped.
pub fn plan<'a>(
    desired: &'a DesiredState<'a>,
    control_planes: &'a [NodeDiff<'a>],
    workers: &'a [Reroute],
    backup: &Contents,
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let mut last = None;
    if let Some((
        first @ [
            NodeDiff {
                node: init_node, ..
            },
        ],
        others,
    )) = control_planes.split_at_checked(1)
    {
        for step in apply::stage(desired, first).steps {
            last = Some(plan.add_from(step, Task::Prepare, [last]));
        }
        let uploaded = plan.add(Task::Upload(init_node), [last]);
        let mut cleared = vec![Some(uploaded)];
        for node in control_planes.iter().map(|diff| diff.node) {
            let mut before = Some(uploaded);
            if node.rejoins {
                let step = plan.add(Task::SetAside(node), [before]);
                plan.steps[step].disruptive = true;
                plan.steps[step].details = vec![
                    backup.effect.clone(),
                    "its pods' emptyDir data is deleted".to_owned(),
                ];
                plan.steps[step].deletes = vec![
                    "the cluster's changes since the backup, of which a copy is kept".to_owned(),
                    crate::kube::EMPTY_DIRS.to_owned(),
                ];
                before = Some(step);
            }
            if backup.has_mounted_files {
                before = Some(plan.add(Task::PlaceFiles(node), [before]));
            }
            cleared.push(before);
        }
        let prepared = apply::prepare(desired, first);
        plan.warnings = prepared.warnings;
        for step in prepared.steps {
            last = Some(plan.add_from(step, Task::Prepare, cleared.drain(..).chain([last])));
        }
        for task in [Task::RestoreEtcd(init_node), Task::Start(init_node)] {
            last = Some(plan.add(task, cleared.drain(..).chain([last])));
        }
        if let Some(start) = last.filter(|_| backup.is_from_the_past) {
            let roles = "the roles that `kbundle kubeconfig` gave";
            plan.steps[start].details = vec![format!(
                "{roles} are deleted, so that no revoked one returns"
            )];
            plan.steps[start].deletes = vec![roles.to_owned()];
        }
        let others = Vec::from_iter(others.iter().map(|diff| diff.node.name.as_str()));
        if let Some(start) = last.filter(|_| !others.is_empty()) {
            plan.steps[start].details.push(format!(
                "then these join it, with the inventory's settings as in an `apply`: {}",
                others.join(", ")
            ));
        }
    }
    for worker in workers {
        let step = plan.add(Task::Reconnect(worker), [last]);
        plan.steps[step].details = vec!["pods that the backup does not have are ended".to_owned()];
        plan.steps[step].deletes = vec!["pods that the backup does not have".to_owned()];
        plan.steps[step].disruptive = true;
    }
    plan
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Prepare(task) => task.host(),
            Self::Upload(node)
            | Self::SetAside(node)
            | Self::PlaceFiles(node)
            | Self::RestoreEtcd(node)
            | Self::Start(node) => Some(node.name.to_string()),
            Self::Reconnect(worker) => Some(worker.name.clone()),
        }
    }

    fn is_delivery(&self) -> bool {
        matches!(self, Self::Prepare(task) if task.is_delivery())
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}
