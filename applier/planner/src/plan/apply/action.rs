//! What a step can do on a host.

use kbundle_bundles::SiteHook;
use kbundle_manifests::inventory::{Hook, Upgrade};
use kbundle_protocol::Part;

use crate::{
    diff::NodeDiff,
    model::PendingAddon,
    plan::graph::Limit,
    render,
    text::{count, megabytes},
};

const ROUTES: &str = "route to the other nodes' pods";

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Deliver,
    /// Ends the life that a removed node had, so that it can join again.
    SetAside,
    Repair,
    Install,
    Configure(&'a Part),
    Import,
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
    Mark,
    PodNetwork,
    PodRoutes,
    AwaitKubelet,
    AwaitReady,
    Probe(ProbeAfter),
    /// Puts the new programs beside those in use, and starts each once.
    StageBinaries,
    /// Returns a node to the programs that it had before a switch was cut off.
    Rollback,
    Snapshot,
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
            Self::Drain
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
                ![render::POD_ROUTES, render::ROOT_KUBECONFIG, render::VIP].contains(&&*part.name)
            }
            Self::Deliver | Self::Mark | Self::PodRoutes | Self::RehearseAddons => false,
            _ => true,
        }
    }

    pub(super) fn describe(self, host: &NodeDiff) -> (&'static str, String) {
        let (name, title) = match self {
            Self::Deliver if host.packs.is_empty() => ("deliver", "deliver the list of contents"),
            Self::Deliver => {
                let bytes = host.packs.iter().map(|pack| pack.compressed.size).sum();
                return (
                    "deliver",
                    format!(
                        "deliver and verify {} ({})",
                        count(host.packs.len(), "pack"),
                        megabytes(bytes)
                    ),
                );
            }
            Self::Import => {
                return (
                    "import",
                    format!(
                        "import and pin {}",
                        count(host.findings.missing_images.len(), "image")
                    ),
                );
            }
            Self::SetAside => (
                "set-aside",
                "end the pods that it had before it was removed",
            ),
            Self::Repair => ("mend", "replace damaged programs"),
            Self::Install => ("install", "install the programs"),
            Self::Configure(part) => match &*part.name {
                render::SYSTEM => (render::SYSTEM, "prepare the system"),
                render::CONTAINERD => (render::CONTAINERD, "set up containerd"),
                render::IMAGE_RESTORE => (render::IMAGE_RESTORE, "restore lost images at boot"),
                render::KUBELET => (render::KUBELET, "set up the kubelet"),
                render::MOUNTED_FILES => (render::MOUNTED_FILES, "write the components' files"),
                render::MOUNTS => (render::MOUNTS, "have services wait for their data"),
                render::POD_ROUTES => (render::POD_ROUTES, ROUTES),
                render::API_NAME => (render::API_NAME, "put the API's name in /etc/hosts"),
                render::VIP => (render::VIP, "point the VIP at the control planes"),
                render::ROOT_KUBECONFIG => (render::ROOT_KUBECONFIG, "give root a kubeconfig"),
                _ => ("configure", "write files"),
            },
            Self::PrepareInit => ("prepare-init", "make the cluster's certificates"),
            Self::Init => ("init", "create the cluster (kubeadm init)"),
            Self::Forget => ("forget", "remove its former self from the cluster"),
            Self::PrepareControlPlane => {
                ("prepare-control-plane", "fetch the cluster's certificates")
            }
            Self::JoinEtcd => ("join-etcd", "join etcd"),
            Self::FinishControlPlane => ("join-control-plane", "join as a control plane"),
            Self::JoinWorker => ("join-worker", "join as a worker"),
            Self::Mark => ("mark", "set labels and taints"),
            Self::PodNetwork => (render::POD_NETWORK, "set up the pod network"),
            Self::PodRoutes => (render::POD_ROUTES, ROUTES),
            Self::AwaitKubelet => ("await-kubelet", "wait until its kubelet is back"),
            Self::AwaitReady => ("await-ready", "wait until it is ready"),
            Self::StageBinaries => ("lay", "lay the new programs beside the old, and try them"),
            Self::Probe(_) => ("probe", "prove that it runs pods"),
            Self::RestoreAddon(CoreAddon::CoreDns) => ("restore-addon", "make CoreDNS again"),
            Self::RestoreAddon(CoreAddon::KubeProxy) => ("restore-addon", "make kube-proxy again"),
            Self::Rollback => ("go-back", "go back to its former programs"),
            Self::Snapshot => ("snapshot", "save a snapshot of etcd"),
            Self::SetConfig { .. } => ("set-config", "update the cluster's configuration"),
            Self::UpgradeControlPlane { .. } => (
                "upgrade-control-plane",
                "upgrade its control plane (kubeadm upgrade)",
            ),
            Self::Hook(moment) => {
                return (moment.name(), format!("run the {} hook", moment.name()));
            }
            Self::Drain => ("drain", "cordon and drain it"),
            Self::Switch => ("switch", "switch to the new programs"),
            Self::Uncordon => ("uncordon", "let pods return"),
            Self::Reconfigure => ("reconfigure", "give its control plane the new settings"),
            Self::UpgradeAddons => ("upgrade-addons", "upgrade kube-proxy and CoreDNS"),
            Self::SetHostname => ("hostname", "set its hostname"),
            Self::InstallPackages => ("packages", "install OS packages"),
            Self::PlaceFiles => ("files", "write the bundle's files"),
            Self::SiteHook(hook) => {
                return (hook.when.name(), format!("run the hook {}", hook.name));
            }
            Self::RehearseAddons => (
                "check-addons",
                "check that the bundle has the add-ons' images",
            ),
            Self::Addon(due) => {
                return (
                    "addon",
                    format!(
                        "{} add-on {}",
                        if due.is_running { "upgrade" } else { "install" },
                        due.addon.name
                    ),
                );
            }
            Self::GarbageCollect => ("collect", "delete what only old bundles needed"),
            Self::TakeOver => ("take-over", "put kbundle's units in place of its own"),
        };
        (name, title.to_owned())
    }
}
