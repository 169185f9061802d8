//! The plans of `apply` and `stage`. Making one does no I/O, so a dry run shows exactly what a real one does.

mod action;
mod planner;

pub use action::Action;
pub use planner::{apply, stage};

use crate::{
    steps::{Limit, Work},
    survey::Surveyed,
};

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

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::OnHost(host, _) => Some(host.node.name.to_string()),
            Self::OnCluster(_) => None,
        }
    }

    fn limit(&self) -> Option<Limit> {
        match self {
            Self::OnHost(_, action) => action.limit(),
            Self::OnCluster(_) => None,
        }
    }

    fn describe(&self) -> (&'static str, String) {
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
