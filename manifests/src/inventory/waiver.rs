//! The names of the checks that a site may waive.

use serde::{Deserialize, Deserializer, de::Error};

/// The checks that `--skip-check` and `skip-checks` can name. The others guard against losing data,
/// or mean that nothing could work.
pub const WAIVABLE: [&str; 25] = [
    "cgroup-v1",
    "changed-settings",
    "clock",
    "commands",
    "cpus",
    "directories",
    "disk",
    "etcd-upgrade",
    "fapolicyd",
    "firewalld",
    "health",
    "images",
    "kernel",
    "machine-id",
    "manifests",
    "memory",
    "mounted-files",
    "overlap",
    "pod-network",
    "ports",
    "probe",
    "reachability",
    "selinux",
    "signature",
    "version",
];

#[derive(Debug, Clone)]
pub(super) struct Waiver(pub String);

impl<'de> Deserialize<'de> for Waiver {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        match WAIVABLE.contains(&&*name) {
            true => Ok(Self(name)),
            false => Err(Error::unknown_variant(&name, &WAIVABLE)),
        }
    }
}
