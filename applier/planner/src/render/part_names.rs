//! The names of parts.

use kbundle_protocol::Unfinished;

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

/// The change that a member goes through for one of these two parts, whose services run its pods.
pub fn restart_of(part: &str) -> Option<Unfinished> {
    match part {
        CONTAINERD => Some(Unfinished::Containerd),
        KUBELET => Some(Unfinished::Kubelet),
        _ => None,
    }
}
