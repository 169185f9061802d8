//! The checks, by the names that reports and `skip-checks` use.

use serde::{Deserialize, Deserializer, Serialize, de::Error};

/// Scripts rely on these names.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    Access,
    Addon,
    Address,
    Admission,
    Adopt,
    Api,
    Backup,
    Base,
    Budgets,
    Bundle,
    Ca,
    CaKey,
    Certificates,
    CgroupV1,
    ChangedSettings,
    Clock,
    Commands,
    Components,
    Confirm,
    Connect,
    Consent,
    Cpus,
    Damage,
    Directories,
    Disk,
    Dns,
    Drift,
    Encryption,
    Endpoint,
    Etcd,
    EtcdData,
    EtcdMember,
    EtcdUpgrade,
    ExternalEtcd,
    Families,
    Fapolicyd,
    Files,
    Firewalld,
    FixedSetting,
    FloatingIp,
    Format,
    Health,
    HostKey,
    Images,
    Inspect,
    Interrupted,
    Kernel,
    KubeProxy,
    Kubelet,
    LastControlPlane,
    Leftovers,
    MachineId,
    Manifests,
    Memory,
    MountedFiles,
    NetworkPolicy,
    NoCluster,
    Node,
    NodeDeleted,
    NodeIp,
    NodeName,
    NotJoined,
    NotListed,
    NotManaged,
    OtherCluster,
    Overlap,
    Pki,
    Plan,
    Platform,
    PodNetwork,
    Pods,
    Ports,
    Probe,
    Quorum,
    Reachability,
    Registry,
    Renewal,
    Restore,
    Revoke,
    Runs,
    Runtime,
    Script,
    Selinux,
    Signature,
    Storage,
    Store,
    Systemd,
    Unfinished,
    UnknownNode,
    Upgrade,
    Version,
    Vip,
    Volumes,
}

impl Check {
    /// Those that `--skip-check` and `skip-checks` can name. The others guard against losing data,
    /// or mean that nothing could work.
    pub const WAIVABLE: [Self; 29] = [
        Self::Budgets,
        Self::CgroupV1,
        Self::ChangedSettings,
        Self::Clock,
        Self::Commands,
        Self::Cpus,
        Self::Directories,
        Self::Disk,
        Self::EtcdUpgrade,
        Self::Fapolicyd,
        Self::Files,
        Self::Firewalld,
        Self::Health,
        Self::Images,
        Self::Kernel,
        Self::Leftovers,
        Self::MachineId,
        Self::Manifests,
        Self::Memory,
        Self::MountedFiles,
        Self::Overlap,
        Self::PodNetwork,
        Self::Ports,
        Self::Probe,
        Self::Reachability,
        Self::Selinux,
        Self::Signature,
        Self::Storage,
        Self::Version,
    ];

    pub fn is_waivable(self) -> bool {
        Self::WAIVABLE.contains(&self)
    }

    pub fn waivable_names() -> [&'static str; Self::WAIVABLE.len()] {
        Self::WAIVABLE.map(Into::into)
    }

    /// The waivable check of this name.
    pub fn waivable(name: &str) -> Option<Self> {
        Self::WAIVABLE
            .into_iter()
            .find(|&check| <&str>::from(check) == name)
    }
}

/// A check that the inventory waives.
#[derive(Debug, Clone)]
pub struct Waiver(pub Check);

impl<'de> Deserialize<'de> for Waiver {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let unknown = || {
            let known = Check::waivable_names().join("`, `");
            Error::custom(format!(
                "unknown variant `{name}`, expected one of `{known}`"
            ))
        };
        Check::waivable(&name).map(Self).ok_or_else(unknown)
    }
}
