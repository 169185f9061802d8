//! Has SELinux confine pods, and leaves the control plane's own as free as they are elsewhere.

use kbundle_protocol::{HEADER, HostFile, paths};
use serde_json::json;

use super::{extras, kubeadm};
use crate::{
    model::{DesiredState, Node, ObservedHost, RuntimeKind},
    text,
};

const DROP_IN: &str = "/etc/systemd/system/containerd.service.d/05-kbundle-selinux.conf";
const PATCHES: &str = "/etc/kbundle/patches";

/// Whether its policy has the types for containers, or will once the bundle's packages are installed.
pub fn knows_containers(desired: &DesiredState, node: &Node) -> bool {
    let kernel = &node.facts().kernel;
    kernel.selinux_knows_containers
        || (kernel.selinux && extras::brings_package(desired, node, "container-selinux"))
}

/// Settled when a host joins: a member's pods may depend on what they are free to do.
pub fn confines(desired: &DesiredState, node: &Node) -> bool {
    let wants = node.runtime.kind == RuntimeKind::Bundled && knows_containers(desired, node);
    node.has_or_joins_with(DROP_IN, wants)
}

/// The directory of the patches that a member's static pods were made with.
pub fn patches_in_use(host: &ObservedHost) -> Option<&str> {
    kubeadm::sites_patches(&host.config).or(host.has_own_file(DROP_IN).then_some(PATCHES))
}

/// Where the patches for its static pods lie, if it has any. kubeadm takes one directory, so the site's is shared.
pub fn patches<'a>(desired: &DesiredState, node: &'a Node) -> Option<&'a str> {
    (node.is_control_plane() && confines(desired, node))
        .then(|| kubeadm::sites_patches(node.config()).unwrap_or(PATCHES))
}

pub fn files(desired: &DesiredState, node: &Node) -> Vec<HostFile> {
    // Policies know containerd by its usual place. At each start, since relabelling the host undoes it.
    let label = r#"ExecStartPre=/bin/sh -c 'if selinuxenabled; then chcon "$$(matchpathcon -n /usr/bin/containerd)" /usr/local/bin/containerd; fi'"#;
    let drop_in = HostFile::public(DROP_IN, format!("{HEADER}[Service]\n{label}\n"));
    let patch = json!({"spec": {"securityContext": {"seLinuxOptions": {"type": "spc_t"}}}});
    let patches = patches(desired, node).into_iter().flat_map(|directory| {
        paths::COMPONENTS.map(|component| {
            HostFile::public(
                format!("{directory}/{component}-kbundle.json"),
                text::json(&patch),
            )
        })
    });
    patches
        .chain(confines(desired, node).then_some(drop_in))
        .collect()
}
