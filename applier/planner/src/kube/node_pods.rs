//! The pods that a drain deals with.

use serde_json::Value;

use super::objects::{controller, full_name, items, text};

/// The pods of one node that a drain deals with: not those of DaemonSets, static ones or finished ones.
#[derive(Default)]
pub struct NodePods {
    pub leaving: Vec<Value>,
    pub staying: Vec<Value>,
    /// No other node takes ordinary pods, and only those of kube-system or without an owner could leave.
    pub have_nowhere_to_go: bool,
    pub all: Vec<Value>,
}

impl NodePods {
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
            let scratch = items(&pod["spec"]["volumes"])
                .iter()
                .filter(|it| it["emptyDir"].is_object());
            let names = Vec::from_iter(scratch.map(|volume| text(&volume["name"])));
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

    /// The same, and which pods stay.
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
