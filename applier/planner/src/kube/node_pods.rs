//! The pods that a drain deals with.

use kbundle_manifests::{Check, inventory::Host};
use serde_json::{Value, json};

use super::objects::{controller, full_name, items, text};
use crate::{Problem, checks};

pub const EMPTY_DIRS: &str = "pods' emptyDir data";

/// The pods of one node that a drain deals with: not those of DaemonSets, static ones or finished ones.
#[derive(Default)]
pub struct NodePods {
    pub leaving: Vec<Value>,
    pub staying: Vec<Value>,
    /// No other node takes ordinary pods, and only those of kube-system or without an owner could leave.
    pub have_nowhere_to_go: bool,
    /// Those that a drain does not deal with.
    pub fixed: Vec<Value>,
    /// For each leaving pod that the API will never evict, the reason.
    pub pinned: Vec<String>,
}

impl NodePods {
    pub fn all(&self) -> impl Iterator<Item = &Value> {
        self.leaving.iter().chain(&self.staying).chain(&self.fixed)
    }

    /// Only what a plan shows, so that a large cluster's pods fit in memory.
    pub fn for_plan(self) -> Self {
        let brief = |pod: &Value| {
            let metadata = &pod["metadata"];
            let owners = Vec::from_iter(controller(pod).map(|_| json!({"controller": true})));
            let scratch = Vec::from_iter(scratch_volumes(pod));
            json!({
                "metadata": {"name": metadata["name"], "namespace": metadata["namespace"], "uid": metadata["uid"], "ownerReferences": owners},
                "spec": {"volumes": scratch},
            })
        };
        Self {
            leaving: self.leaving.iter().map(brief).collect(),
            staying: self.staying.iter().map(brief).collect(),
            fixed: Vec::new(),
            ..self
        }
    }

    /// What would make a drain of this host wait until its time is up.
    pub fn blockers(&self, host: &Host) -> Vec<Problem> {
        if host.skip_checks.contains(&Check::Budgets) {
            return Vec::new();
        }
        let remedy = format!(
            "add a replica, or relax the budget; if something does that once the node is cordoned, waive this{}",
            checks::waiver_hint(Check::Budgets)
        );
        let problem = |cause| Problem::new(Check::Budgets, cause, &remedy).on(host.label());
        self.pinned.iter().map(problem).collect()
    }

    /// What is lost with the pods that leave, for a plan.
    pub fn losses(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for pod in &self.leaving {
            if controller(pod).is_none() {
                lines.push(format!(
                    "end {}, which nothing will start again",
                    full_name(pod)
                ));
            }
            let names = Vec::from_iter(scratch_volumes(pod).map(|volume| text(&volume["name"])));
            if !names.is_empty() {
                lines.push(format!(
                    "delete the emptyDir data of {}: {}",
                    full_name(pod),
                    names.join(", ")
                ));
            }
        }
        lines
    }

    /// The kinds of those losses.
    pub fn deletes(&self) -> Vec<String> {
        let has = |is_so: fn(&Value) -> bool| self.leaving.iter().any(is_so);
        let kinds = [
            has(|pod| controller(pod).is_none()).then_some("pods that nothing will start again"),
            has(|pod| scratch_volumes(pod).next().is_some()).then_some(EMPTY_DIRS),
        ];
        kinds.into_iter().flatten().map(str::to_owned).collect()
    }

    /// The losses, and which pods stay.
    pub fn describe(&self) -> Vec<String> {
        let stay = |pod| {
            format!(
                "leave {} running, as no other node can take it",
                full_name(pod)
            )
        };
        self.losses()
            .into_iter()
            .chain(self.staying.iter().map(stay))
            .collect()
    }
}

fn scratch_volumes(pod: &Value) -> impl Iterator<Item = &Value> {
    let volumes = items(&pod["spec"]["volumes"]).iter();
    volumes.filter(|it| it["emptyDir"].is_object())
}
