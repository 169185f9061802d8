//! A plan: steps that wait for each other, and its digest.

use std::collections::BTreeSet;

use kbundle_bundles::Digest;
use serde::Serialize;

/// What the scheduler must know of a command's tasks.
pub trait Work {
    /// The node's name, or `None` for the cluster as a whole.
    fn host(&self) -> Option<String>;

    /// The limit that this task counts against. With `None`, disruptive steps run one at a time.
    fn limit(&self) -> Option<Limit> {
        None
    }

    /// What this task interrupts if it is disruptive, where that is not its host.
    fn interrupts(&self) -> Option<String> {
        None
    }

    /// Deliveries are left out of the digest, so that `stage` can come between a plan's review and its run.
    fn is_delivery(&self) -> bool {
        false
    }
}

/// What only so many steps may use at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    /// etcd takes one change of members at a time.
    Etcd,
    Join,
    Disruption,
    /// The plan itself says how many nodes go at once, and what a failure stops.
    Batch,
}

impl Limit {
    pub fn capacity(self) -> usize {
        match self {
            Self::Etcd | Self::Disruption => 1,

            Self::Join => 32,
            Self::Batch => usize::MAX,
        }
    }
}

pub struct Plan<T> {
    pub steps: Vec<Step<T>>,
    /// What the operator should know, and that stops nothing.
    pub warnings: Vec<String>,
    /// What needs consent besides the disruptive steps.
    pub concerns: Vec<String>,
}

pub struct Step<T> {
    pub task: T,
    /// These must have succeeded.
    pub needs: Vec<StepId>,
    /// These must have ended, well or not.
    pub after: Vec<StepId>,
    pub details: Vec<String>,
    /// Those of the details that a brief plan leaves out.
    pub routine: Vec<String>,
    /// It interrupts something that works, so it is not taken without asking, nor after another such step failed.
    pub disruptive: bool,
    /// The kinds of thing that it deletes, for the summary of a plan. Its details name each one.
    pub deletes: Vec<String>,
    /// The run can do without it: if nobody consents to the disruptive steps, it is left for later.
    pub optional: bool,
}

impl<T> Default for Plan<T> {
    fn default() -> Self {
        Self {
            steps: Vec::new(),
            warnings: Vec::new(),
            concerns: Vec::new(),
        }
    }
}

impl<T: Work> Plan<T> {
    pub fn add(&mut self, task: T, needs: impl IntoIterator<Item = Option<StepId>>) -> StepId {
        let needs: BTreeSet<_> = needs.into_iter().flatten().collect();
        self.steps.push(Step {
            task,
            needs: needs.into_iter().collect(),
            after: Vec::new(),
            details: Vec::new(),
            disruptive: false,
            routine: Vec::new(),
            deletes: Vec::new(),
            optional: false,
        });
        self.steps.len() - 1
    }

    /// Adds a step of another command's plan, as a task of this one and with other `needs`.
    pub fn add_from<U>(
        &mut self,
        step: Step<U>,
        wrap: impl FnOnce(U) -> T,
        needs: impl IntoIterator<Item = Option<StepId>>,
    ) -> StepId {
        let id = self.add(wrap(step.task), needs);
        let own = &mut self.steps[id];
        (own.details, own.routine, own.deletes) = (step.details, step.routine, step.deletes);
        own.disruptive = step.disruptive;
        id
    }

    /// The steps as people and pipelines see them. `describe` gives a step's name and title.
    pub fn summaries(
        &self,
        describe: impl Fn(StepId, &Step<T>) -> (&'static str, String),
    ) -> Vec<StepSummary> {
        let summary = |(id, step): (StepId, &Step<T>)| {
            let (name, title) = describe(id, step);
            StepSummary {
                id,
                host: step.task.host(),
                name,
                title,
                details: step.details.clone(),
                needs: step.needs.clone(),
                after: step.after.clone(),
                disruptive: step.disruptive,
                routine: step.routine.clone(),
                deletes: step.deletes.clone(),
                interrupts: step.task.interrupts(),
                is_delivery: step.task.is_delivery(),
            }
        };
        self.steps.iter().enumerate().map(summary).collect()
    }
}

/// A plan's digest, which `--expect-plan` names.
pub fn digest(steps: &[StepSummary], inputs: &str) -> Digest {
    let counts = |step: &&StepSummary| !step.is_delivery;
    let named = |ids: &[StepId]| -> Vec<_> {
        ids.iter()
            .map(|&id| &steps[id])
            .filter(counts)
            .map(|step| (&step.host, step.name))
            .collect()
    };
    let essence = |step: &StepSummary| {
        serde_json::json!([
            step.host,
            step.name,
            step.title,
            step.details,
            step.disruptive,
            named(&step.needs),
            named(&step.after)
        ])
    };
    let steps: Vec<_> = steps.iter().filter(counts).map(essence).collect();
    Digest::of(serde_json::json!([inputs, steps]).to_string())
}

impl StepSummary {
    /// Its host's name, or "cluster".
    pub fn place(&self) -> &str {
        self.host.as_deref().unwrap_or("cluster")
    }
}

/// A step's place in its plan. Steps depend only on earlier ones.
pub type StepId = usize;

/// A step as people and pipelines see it.
#[derive(Debug, Clone, Serialize)]
pub struct StepSummary {
    pub id: StepId,
    /// `None` for the cluster as a whole.
    pub host: Option<String>,
    pub name: &'static str,
    pub title: String,
    pub details: Vec<String>,
    pub needs: Vec<StepId>,
    pub after: Vec<StepId>,
    pub disruptive: bool,
    /// See [`Step::routine`].
    #[serde(skip)]
    pub routine: Vec<String>,
    #[serde(skip)]
    pub is_delivery: bool,
    #[serde(skip)]
    pub deletes: Vec<String>,
    /// See [`Work::interrupts`].
    #[serde(skip)]
    pub interrupts: Option<String>,
}
