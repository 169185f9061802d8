//! What the engine tells the person or pipeline that runs it, and what it asks.

use std::sync::Arc;

use kbundle_manifests::Check;
use kbundle_planner::{Problem, plan::StepSummary};
use kbundle_protocol::Secret;

/// Implemented by the command line. The questions may block.
pub trait Console: Send + Sync {
    fn show(&self, event: Event<'_>);
    /// `None` when there is nobody to ask.
    fn confirm(&self, question: &str) -> Option<bool>;
    fn ask_secret(&self, what: &str) -> Option<String>;
}

#[derive(Debug)]
pub enum Event<'a> {
    Note(&'a str),
    Warning(&'a str),
    /// What kubeadm printed.
    Output {
        host: &'a str,
        text: &'a str,
    },
    /// These steps are about to run. The events below name them by position.
    Running(&'a [StepSummary]),
    Started(usize),
    Sent {
        step: usize,
        bytes: u64,
        total: u64,
    },
    /// What holds up a step that has started, or `None` once it goes on. It may quote the cluster.
    Waiting {
        step: usize,
        reason: Option<&'a str>,
    },
    Finished(usize),
    Failed(usize),
    /// A step that it needs has failed.
    Skipped(usize),
}

/// Why a command ended before it changed anything.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Misuse(String),
    #[error("{} found, and nothing was changed", match .0.len() { 1 => "1 blocker".to_owned(), count => format!("{count} blockers") })]
    Blocked(Vec<Problem>),
    #[error("interrupted, and nothing was changed")]
    Interrupted,
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

impl Error {
    /// For a command that has changed something by now, so that this is no refusal.
    pub(crate) fn into_failures(self, check: Check) -> Vec<Problem> {
        match self {
            Self::Blocked(problems) => problems,
            Self::Interrupted => vec![interruption()],
            stop => vec![Problem::new(check, stop, RESUME)],
        }
    }
}

const RESUME: &str = "run the same command again: it resumes";

/// Ctrl-C, after something has changed.
pub(crate) fn interruption() -> Problem {
    Problem::new(Check::Interrupted, "the run was stopped part-way", RESUME)
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Blocked(vec![problem])
    }
}

#[derive(Clone)]
pub struct Operator(pub Arc<dyn Console>);

impl Operator {
    pub(crate) fn show(&self, event: Event<'_>) {
        self.0.show(event);
    }

    /// Asks for a yes or a no. On a thread of its own, so that heartbeats go on while a person thinks.
    pub(crate) async fn confirm(&self, question: String) -> Option<bool> {
        let console = self.0.clone();
        tokio::task::spawn_blocking(move || console.confirm(&question))
            .await
            .ok()?
    }

    pub(crate) async fn ask_secret(&self, what: &str) -> Option<Secret> {
        let (console, what) = (self.0.clone(), what.to_owned());
        tokio::task::spawn_blocking(move || console.ask_secret(&what))
            .await
            .ok()?
            .map(Secret::from)
    }
}
