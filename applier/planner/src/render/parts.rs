//! The list of a node's parts.

use kbundle_protocol::{HostFile, Part, PartKind, paths};

use super::{
    cis, containerd, guards, kubelet, maintenance, mirrors, mounts, site_containerd,
    system::{self, api_name},
    vip,
};
use crate::model::{DesiredState, Node};

/// All of a node's parts but those of the pod network, which depend on the ranges that the cluster hands out.
pub fn parts(desired: &DesiredState, node: &Node) -> Vec<Part> {
    let api_address = desired.settings.record.vip.map(|vip| {
        if node.is_control_plane() {
            node.ip()
        } else {
            vip
        }
    });
    let parts = [
        Some(system::part(desired, node)),
        Some(mounts::part(desired, node)),
        guards::firewalld(desired, node),
        guards::fapolicyd(node),
        containerd::part(desired, node),
        containerd::image_restore(node),
        mirrors::part(desired, node),
        mirrors::sites_part(desired, node),
        site_containerd::part(node),
        Some(kubelet::part(desired, node)),
        mounted_files(desired, node),
        api_address.map(|address| api_name(desired, address)),
        vip::part(desired, node),
        root_kubeconfig(node),
        maintenance::part(desired, node),
    ];
    parts.into_iter().flatten().collect()
}

pub fn mounted_files(desired: &DesiredState, node: &Node) -> Option<Part> {
    let cluster = &desired.inventory.cluster;
    let mounted = [
        &cluster.api_server,
        &cluster.controller_manager,
        &cluster.scheduler,
    ]
    .into_iter()
    .flat_map(|it| &it.files);
    let files = mounted.map(|file| HostFile::private(file.to.as_str(), file.text.clone()));
    let files: Vec<_> = files.chain(cis::audit_policy(desired)).collect();
    (node.is_control_plane() && !files.is_empty()).then_some(Part {
        kind: PartKind::MountedFiles,
        files,
        service: None,
    })
}

/// A link, so that it follows when the certificates are renewed.
fn root_kubeconfig(node: &Node) -> Option<Part> {
    let files = vec![HostFile::link(
        paths::ROOT_KUBECONFIG,
        paths::ADMIN_KUBECONFIG,
    )];
    node.is_control_plane().then_some(Part {
        kind: PartKind::RootKubeconfig,
        files,
        service: None,
    })
}
