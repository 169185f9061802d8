//! A run as a graph of steps. Making one does no I/O, so a dry run shows exactly what a real one does.

mod action;
mod planner;

use serde::Serialize;

pub use action::{Action, Limit};
pub use planner::{apply, stage};

use crate::survey::Surveyed;

/// A step's place in its plan. Steps depend only on earlier ones.
pub type StepId = usize;

#[derive(Default)]
pub struct Plan<'a> {
    pub steps: Vec<Step<'a>>,
    /// What the operator should know, and that stops nothing.
    pub warnings: Vec<String>,
}

pub struct Step<'a> {
    pub task: Task<'a>,
    /// These must have succeeded.
    pub needs: Vec<StepId>,
    /// These must have ended, well or not.
    pub after: Vec<StepId>,
    pub details: Vec<String>,
    /// It interrupts something that works, so it is not taken without asking.
    pub disruptive: bool,
}

pub enum Task<'a> {
    OnHost(&'a Surveyed<'a>, Action<'a>),
    OnCluster(ClusterAction),
}

/// These go through whichever control plane is healthy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClusterAction {
    IssueToken,
    UploadCertificates,
    SetCorefile,
    AwaitDns,
    /// Runs after failures and after Ctrl-C too.
    Revoke,
}

/// A step as people and pipelines see it.
#[derive(Debug, Clone, Serialize)]
pub struct Outline {
    pub id: StepId,
    /// `None` for the cluster as a whole.
    pub host: Option<String>,
    pub name: &'static str,
    pub title: String,
    pub details: Vec<String>,
    pub needs: Vec<StepId>,
    pub after: Vec<StepId>,
    pub disruptive: bool,
}

impl<'a> Plan<'a> {
    fn add(&mut self, task: Task<'a>, needs: impl IntoIterator<Item = Option<StepId>>) -> StepId {
        let needs = needs
            .into_iter()
            .flatten()
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect();
        self.steps.push(Step {
            task,
            needs,
            after: Vec::new(),
            details: Vec::new(),
            disruptive: false,
        });
        self.steps.len() - 1
    }

    pub fn outline(&self) -> Vec<Outline> {
        let outline = |(id, step): (StepId, &Step)| {
            let (name, title) = step.task.describe();
            let Step {
                needs,
                after,
                details,
                disruptive,
                ..
            } = step;
            let host = step.task.host().map(|host| host.node.name.to_string());
            Outline {
                id,
                host,
                name,
                title,
                details: details.clone(),
                needs: needs.clone(),
                after: after.clone(),
                disruptive: *disruptive,
            }
        };
        self.steps.iter().enumerate().map(outline).collect()
    }
}

impl<'a> Task<'a> {
    pub fn host(&self) -> Option<&'a Surveyed<'a>> {
        match self {
            Self::OnHost(host, _) => Some(host),
            Self::OnCluster(_) => None,
        }
    }

    pub fn limit(&self) -> Option<Limit> {
        match self {
            Self::OnHost(_, action) => action.limit(),
            Self::OnCluster(_) => None,
        }
    }

    /// A name that scripts can rely on, and a title for people.
    pub fn describe(&self) -> (&'static str, String) {
        let (name, title) = match self {
            Self::OnHost(host, action) => return action.describe(host),
            Self::OnCluster(ClusterAction::IssueToken) => {
                ("issue-token", "issue a short-lived join token")
            }
            Self::OnCluster(ClusterAction::UploadCertificates) => {
                ("upload-certs", "upload the certificates, encrypted")
            }
            Self::OnCluster(ClusterAction::SetCorefile) => {
                ("corefile", "replace CoreDNS's configuration")
            }
            Self::OnCluster(ClusterAction::AwaitDns) => ("await-dns", "wait for CoreDNS"),
            Self::OnCluster(ClusterAction::Revoke) => {
                ("revoke", "delete tokens and uploaded certificates")
            }
        };
        (name, title.to_owned())
    }
}
