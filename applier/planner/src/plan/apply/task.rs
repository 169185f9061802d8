//! What a step of `apply` does, and where.

use super::action::Action;
use crate::{
    diff::NodeDiff,
    plan::graph::{Limit, Work},
};

pub enum Task<'a> {
    OnHost(&'a NodeDiff<'a>, Action<'a>),
    OnCluster(ClusterAction),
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
            Self::OnCluster(ClusterAction::SpreadDns) => {
                ("spread-dns", "spread CoreDNS over the nodes")
            }
            Self::OnCluster(ClusterAction::SetSafeguards) => {
                ("safeguards", "set the cluster's safeguards")
            }
            Self::OnCluster(ClusterAction::AwaitDns) => ("await-dns", "wait for CoreDNS"),
            Self::OnCluster(ClusterAction::ConfigureKubeProxy) => {
                ("kube-proxy", "give kube-proxy the new settings")
            }
            Self::OnCluster(ClusterAction::RecordAdoption) => {
                ("record", "note in the cluster that kbundle manages it")
            }
            Self::OnCluster(ClusterAction::Revoke) => {
                ("revoke", "delete tokens and uploaded certificates")
            }
        };
        (name, title.to_owned())
    }
}

/// These go through whichever control plane is healthy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClusterAction {
    IssueToken,
    UploadCertificates,
    SetCorefile,
    SpreadDns,
    SetSafeguards,
    AwaitDns,
    ConfigureKubeProxy,
    /// Writes the record by which kbundle manages an adopted cluster.
    RecordAdoption,
    /// Runs after failures and after Ctrl-C too.
    Revoke,
}
