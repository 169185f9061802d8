//! Turns the site into what each host must hold: files, units, programs, images and kubeadm's input. No I/O.

pub mod artifacts;
pub mod cis;
mod containerd;

pub mod diff;
pub mod encryption;
pub mod extras;
pub mod kubeadm;
pub mod kubelet;
pub mod marks;
mod merge;
pub mod mounts;
pub mod overlay;
pub mod pod_network;
pub mod registry;
mod system;
mod unit;
mod vip;

use kbundle_protocol::{HostFile, Kept, Part, Unfinished, paths};
use serde::Serialize;

pub use system::{api_name, changes as system_changes};

use crate::site::{Node, Site};
pub use crate::text::json;

pub const SYSTEM: &str = "system";
pub const MOUNTS: &str = "mounts";
pub const CONTAINERD: &str = "containerd";
pub const KUBELET: &str = "kubelet";
pub const IMAGE_RESTORE: &str = "image-restore";
pub const MOUNTED_FILES: &str = "mounted-files";
pub const API_NAME: &str = "api-name";
pub const VIP: &str = "vip";
pub const ROOT_KUBECONFIG: &str = "root-kubeconfig";
pub const POD_NETWORK: &str = "pod-network";
pub const POD_ROUTES: &str = "pod-routes";

/// All of a node's parts but those of the pod network, which depend on the ranges that the cluster hands out.
pub fn parts(site: &Site, node: &Node) -> Vec<Part> {
    let api_address = site.settings.record.vip.map(|vip| {
        if node.is_control_plane() {
            node.ip()
        } else {
            vip
        }
    });
    let parts = [
        Some(system::part(site, node)),
        Some(mounts::part(site, node)),
        containerd::part(site, node),
        containerd::image_restore(node),
        Some(kubelet::part(site, node)),
        mounted_files(site, node),
        api_address.map(|address| api_name(site, address)),
        vip::part(site, node),
        root_kubeconfig(node),
    ];
    parts.into_iter().flatten().collect()
}

pub fn mounted_files(site: &Site, node: &Node) -> Option<Part> {
    let cluster = &site.inventory.cluster;
    let mounted = [
        &cluster.api_server,
        &cluster.controller_manager,
        &cluster.scheduler,
    ]
    .into_iter()
    .flat_map(|it| &it.files);
    let files = mounted.map(|file| HostFile::private(file.to.as_str(), file.text.clone()));
    let files: Vec<_> = files.chain(cis::audit_policy(site)).collect();
    (node.is_control_plane() && !files.is_empty()).then(|| Part {
        name: MOUNTED_FILES.to_owned(),
        files,
        service: None,
    })
}

/// A link, so that it follows when the certificates are renewed.
fn root_kubeconfig(node: &Node) -> Option<Part> {
    let files = vec![HostFile::link(
        "/root/.kube/config",
        paths::ADMIN_KUBECONFIG,
    )];
    node.is_control_plane().then(|| Part {
        name: ROOT_KUBECONFIG.to_owned(),
        files,
        service: None,
    })
}

fn kept(path: &str, content: impl Serialize) -> HostFile {
    HostFile::public(path, json(&Kept::new(content)))
}

pub fn joined(items: &[impl ToString]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// The change that a member goes through for one of these two parts, whose services run its pods.
pub fn restart_of(part: &str) -> Option<Unfinished> {
    match part {
        CONTAINERD => Some(Unfinished::Containerd),
        KUBELET => Some(Unfinished::Kubelet),
        _ => None,
    }
}
