//! What hosts are asked when a run connects.

use kbundle_manifests::inventory::{Host, Inventory};
use kbundle_protocol::{Gather, paths};

use crate::{render, site};

/// What a host must say about itself for the checks and the plan.
pub fn questions(host: &Host, inventory: &Inventory) -> Gather {
    let texts = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    Gather {
        commands: texts(&site::COMMANDS),
        units: texts(&[
            "firewalld.service",
            "fapolicyd.service",
            "NetworkManager.service",
        ]),
        modules: texts(&render::modules()),
        directories: vec![
            paths::PROGRAMS.into(),
            site::store_directory(host),
            site::containerd_directory(host),
            site::kubelet_directory(host),
            site::etcd_directory(&inventory.cluster),
            "/etc".into(),
            "/usr/local/bin".into(),
        ],
    }
}
