//! What a step can do on a host.

use kbundle_bundles::SiteHook;
use kbundle_manifests::inventory::{Hook, Upgrade};
use kbundle_protocol::{Part, PartKind};

use crate::{model::PendingAddon, plan::graph::Limit};

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Deliver,
    /// Ends the life that a removed node had, so that it can join again.
    SetAside,
    Repair,
    Install,
    Configure(&'a Part),
    Import,
    /// Takes away names that lead to images which they no longer stand for.
    Untag,
    /// Makes certificates and kubeconfigs. Nothing runs yet, so this can be redone from scratch.
    PrepareInit,
    Init,
    /// Takes the host's former self out of the cluster.
    Forget,
    /// Like `PrepareInit`, with the certificates fetched from the cluster.
    PrepareControlPlane,
    JoinEtcd,
    FinishControlPlane,
    JoinWorker,
    SetLabelsAndTaints,
    PodNetwork,
    PodRoutes,
    AwaitKubelet,
    AwaitReady,
    Probe(ProbeAfter),
    /// After API servers have restarted: waits until every ready worker notices new pods again.
    AwaitWorkers,
    /// Puts the new programs beside those in use, and starts each once.
    StageBinaries,
    /// Returns a node to the programs that it had before a switch was cut off.
    Rollback,
    Backup {
        before_upgrade: bool,
    },
    /// Restarts its etcd with the inventory's quota, while the cluster cannot write.
    RaiseQuota,
    Renew,
    /// Writes kubeadm's configuration and the record. `upgrades` also names the bundle's etcd there.
    SetConfig {
        upgrades: bool,
    },
    /// The `first` also moves the cluster's configuration on.
    UpgradeControlPlane {
        first: bool,
    },
    Hook(DrainHook),
    Drain,
    Switch,
    Uncordon,
    Reconfigure,
    /// Brings kube-proxy and CoreDNS to the bundle's images, with this control plane's kubeadm.
    UpgradeAddons,
    /// Has this control plane's kubeadm make one of those again.
    RestoreAddon(CoreAddon),
    GarbageCollect,
    TakeOver,
    SetHostname,
    InstallPackages,
    PlaceFiles,
    SiteHook(&'a SiteHook),
    /// Renders the charts that have values of the site's, where the operator's machine could not.
    RehearseAddons,
    Addon(&'a PendingAddon<'a>),
}

/// What a probe follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeAfter {
    /// A change that the next node waits for.
    Change,
    /// The same, and the bundle's files are taken back if it fails.
    Files,
    /// The whole run.
    Run,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CoreAddon {
    CoreDns,
    KubeProxy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DrainHook {
    BeforeDrain,
    AfterReturn,
}

impl DrainHook {
    pub fn name(self) -> &'static str {
        match self {
            Self::BeforeDrain => "before-drain",
            Self::AfterReturn => "after-return",
        }
    }

    pub fn hook(self, upgrade: &Upgrade) -> Option<&Hook> {
        match self {
            Self::BeforeDrain => upgrade.before_drain.as_ref(),
            Self::AfterReturn => upgrade.after_return.as_ref(),
        }
    }
}

impl Action<'_> {
    pub(super) fn limit(self) -> Option<Limit> {
        match self {
            Self::Forget | Self::JoinEtcd => Some(Limit::Etcd),
            Self::JoinWorker => Some(Limit::Join),
            Self::Configure(Part {
                kind: PartKind::Fapolicyd | PartKind::Firewalld,
                ..
            })
            | Self::Drain
            | Self::Switch
            | Self::InstallPackages
            | Self::PlaceFiles
            | Self::SiteHook(_) => Some(Limit::Batch),
            _ => None,
        }
    }

    /// Whether a member must pass the probe after it.
    pub fn may_break_pods(self) -> bool {
        match self {
            Self::Configure(part) => {
                // The step for `RegistryPath` has a probe of its own.
                !matches!(
                    part.kind,
                    PartKind::Maintenance
                        | PartKind::PodRoutes
                        | PartKind::Registry
                        | PartKind::RegistryHosts
                        | PartKind::RegistryPath
                        | PartKind::RootKubeconfig
                        | PartKind::Vip
                )
            }
            Self::AwaitWorkers
            | Self::Backup { .. }
            | Self::Deliver
            | Self::SetLabelsAndTaints
            | Self::PodRoutes
            | Self::RehearseAddons => false,
            _ => true,
        }
    }
}
