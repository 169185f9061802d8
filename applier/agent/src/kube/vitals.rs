//! What shows a node's health without asking its cluster.

use std::{fs, os::unix::fs::MetadataExt};

use anyhow::Result;
use kbundle_protocol::{API_COMPONENTS, Vitals, paths};

use super::{certificates, components, control_plane::ControlPlane};
use crate::{host::facts, vip};

pub fn read() -> Result<Vitals> {
    let runs = |name: &&str| !components::processes(name).is_empty();
    Ok(Vitals {
        certificates: certificates::list(),
        missing_keys: certificates::missing_keys(),
        restricted: is_restricted(),

        api_version: ControlPlane::tag_of(
            facts::components(paths::MANIFESTS.as_ref()).get("kube-apiserver"),
        ),
        components: API_COMPONENTS
            .into_iter()
            .filter(runs)
            .map(str::to_owned)
            .collect(),
        vip: vip::backends()
            .map_err(|error| format!("{error:#}"))
            .transpose(),
        dns_is_stale: facts::resolver::dns_is_stale(),
        failed_jobs: crate::maintenance::failed_jobs(),
    })
}

/// Whether only root can read kubeadm's files, as the CIS profile has it.
pub fn is_restricted() -> bool {
    fs::metadata(paths::CLUSTER_CA).is_ok_and(|found| found.mode() & 0o077 == 0)
}
