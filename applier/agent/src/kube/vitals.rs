//! What shows a node's health without asking its cluster.

use std::{fs, os::unix::fs::MetadataExt};

use anyhow::Result;
use kbundle_protocol::{API_COMPONENTS, Vitals, paths};
use serde_json::Value;

use super::{certificates, components};
use crate::vip;

pub fn read() -> Result<Vitals> {
    let runs = |name: &&str| !components::processes(name).is_empty();
    Ok(Vitals {
        certificates: certificates::list(),
        missing_keys: certificates::missing_keys(),
        restricted: fs::metadata(paths::CLUSTER_CA).is_ok_and(|found| found.mode() & 0o077 == 0),

        api_version: api_version(),
        components: API_COMPONENTS
            .into_iter()
            .filter(runs)
            .map(str::to_owned)
            .collect(),
        vip: vip::backends()
            .map_err(|error| format!("{error:#}"))
            .transpose(),
    })
}

fn api_version() -> Option<String> {
    let manifest = fs::read("/etc/kubernetes/manifests/kube-apiserver.yaml").ok()?;
    let pod: Value = yaml_serde::from_slice(&manifest).ok()?;
    let image = pod["spec"]["containers"][0]["image"].as_str()?;
    // A tag cannot hold the plus of a version's build metadata.
    Some(
        image
            .split('@')
            .next()?
            .rsplit_once(':')?
            .1
            .replace('_', "+"),
    )
}
