//! The steps of a restore's first half.

use kbundle_planner::{
    diff::NodeDiff,
    model::{Node, ObservedHost},
    plan::{
        Limit, Plan, Reroute, Step, Work,
        apply::{self, Action},
    },
};

use super::checks::has_former_life;
use crate::commands::backup::Backup;

pub const WAKE: &str = "reconnect";

pub enum Task<'a> {
    /// One of `apply`'s steps.
    Ordinary(&'a Step<apply::Task<'a>>),
    Upload(&'a Node<'a>),
    SetAside(&'a Node<'a>),
    PlaceFiles(&'a Node<'a>),
    Seed(&'a Node<'a>),
    Start(&'a Node<'a>),
    Wake(&'a Reroute),
}

/// What can fail for lack of room comes before the first step that ends anything.
pub fn plan<'a>(
    control_planes: &'a [NodeDiff<'a>],
    ordinary: &'a Plan<apply::Task<'a>>,
    workers: &'a [Reroute],
    as_they_are: &[ObservedHost],
    backup: &Backup,
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let mut last = None;
    if let Some(init_node) = control_planes.first().map(|host| host.node) {
        let steps = || {
            ordinary
                .steps
                .iter()
                .take_while(|step| !matches!(step.task, apply::Task::OnHost(_, Action::Init)))
        };
        for step in
            steps().filter(|step| matches!(step.task, apply::Task::OnHost(_, Action::Deliver)))
        {
            last = Some(plan.add(Task::Ordinary(step), [last]));
        }
        let uploaded = plan.add(Task::Upload(init_node), [last]);
        let mut cleared = vec![Some(uploaded)];
        for node in control_planes.iter().map(|host| host.node) {
            let mut before = Some(uploaded);
            if has_former_life(&as_they_are[node.index]) {
                let step = plan.add(Task::SetAside(node), [before]);
                plan.steps[step].disruptive = true;
                plan.steps[step].details = vec![
                    format!(
                        "the cluster goes back to how it was at {}",
                        backup.created()
                    ),
                    "its pods' emptyDir data is deleted".to_owned(),
                ];
                before = Some(step);
            }
            if !backup.mounted_files().is_empty() {
                before = Some(plan.add(Task::PlaceFiles(node), [before]));
            }
            cleared.push(before);
        }
        let prepares = |step: &&Step<apply::Task>| {
            matches!(
                step.task,
                apply::Task::OnHost(
                    _,
                    Action::SetHostname
                        | Action::InstallPackages
                        | Action::PlaceFiles
                        | Action::SiteHook(_)
                        | Action::Install
                        | Action::Configure(_)
                        | Action::Import
                )
            )
        };
        for task in steps()
            .filter(prepares)
            .map(Task::Ordinary)
            .chain([Task::Seed(init_node), Task::Start(init_node)])
        {
            last = Some(plan.add(task, std::mem::take(&mut cleared).into_iter().chain([last])));
        }
        let others: Vec<_> = control_planes[1..]
            .iter()
            .map(|host| host.node.name.as_str())
            .collect();
        if let Some(start) = last.filter(|_| !others.is_empty()) {
            plan.steps[start].details = vec![format!(
                "then these join it, as with `apply`: {}",
                others.join(", ")
            )];
        }
    }
    for worker in workers {
        let step = plan.add(Task::Wake(worker), [last]);
        plan.steps[step].details = vec!["pods that the backup does not have are ended".to_owned()];
        plan.steps[step].disruptive = true;
    }
    plan
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Ordinary(step) => step.task.host(),
            Self::Upload(node)
            | Self::SetAside(node)
            | Self::PlaceFiles(node)
            | Self::Seed(node)
            | Self::Start(node) => Some(node.name.to_string()),
            Self::Wake(worker) => Some(worker.name.clone()),
        }
    }

    fn describe(&self) -> (&'static str, String) {
        let (name, title) = match self {
            Self::Ordinary(step) => return step.task.describe(),
            Self::Upload(_) => ("upload-snapshot", "deliver etcd's snapshot"),
            Self::SetAside(_) => (
                "set-aside",
                "end its pods, and move its etcd data and certificates aside",
            ),
            Self::PlaceFiles(_) => (
                "place-files",
                "write the backup's encryption key and mounted files",
            ),
            Self::Seed(_) => ("restore-etcd", "restore etcd's data and the certificates"),
            Self::Start(_) => ("init", "start the control plane (kubeadm init)"),
            Self::Wake(_) => (
                WAKE,
                "point it at the restored cluster, and restart its kubelet",
            ),
        };
        (name, title.to_owned())
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}
