//! What a step of `apply` does, and where.

use super::action::{Action, CoreAddon};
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
            Self::OnHost(diff, _) => Some(diff.node.name.to_string()),
            Self::OnCluster(_) => None,
        }
    }

    fn interrupts(&self) -> Option<String> {
        use ClusterAction::*;
        Some(match self {
            Self::OnHost(_, Action::Addon(due)) => format!("add-on {}", due.addon.name),
            Self::OnHost(_, Action::UpgradeAddons) => "kube-proxy and CoreDNS".to_owned(),
            Self::OnHost(_, Action::RestoreAddon(CoreAddon::KubeProxy))
            | Self::OnCluster(ConfigureKubeProxy) => "kube-proxy".to_owned(),
            Self::OnCluster(SetCorefile | SpreadDns) => "CoreDNS".to_owned(),
            Self::OnCluster(RestartOutdated) => "the pods whose image was rebuilt".to_owned(),
            Self::OnCluster(Uninstall(_)) => "the add-ons that it uninstalls".to_owned(),
            Self::OnHost(..)
            | Self::OnCluster(
                IssueToken | UploadCertificates | SetSafeguards | AwaitDns | AwaitFloatingIp
                | RelieveEtcd | RecordAdoption | RecordLoaded | Revoke,
            ) => return None,
        })
    }

    fn is_delivery(&self) -> bool {
        matches!(self, Self::OnHost(_, Action::Deliver))
    }

    fn limit(&self) -> Option<Limit> {
        match self {
            Self::OnHost(_, action) => action.limit(),
            Self::OnCluster(_) => None,
        }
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
    AwaitFloatingIp,
    /// Compacts and defragments an etcd that is out of quota, and clears its alarm.
    RelieveEtcd,
    ConfigureKubeProxy,
    /// Writes the record by which kbundle manages an adopted cluster.
    RecordAdoption,
    /// Notes the images that were loaded, for nodes that join later.
    RecordLoaded,
    /// Restarts the workloads that run an image which another of its name has replaced.
    RestartOutdated,
    /// By its place in `DesiredState::leaving`.
    Uninstall(usize),
    /// Runs after failures and after Ctrl-C too.
    Revoke,
}
