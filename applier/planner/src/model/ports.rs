//! The ports that a node's programs listen on.

use kbundle_manifests::inventory::API_PORT;
pub use kbundle_protocol::KUBELET_PORT;

use crate::kube::{ETCD_PORT, etcd::PEER_PORT};
pub const KUBELET: [u16; 2] = [10248, KUBELET_PORT];
pub const KUBE_PROXY: [u16; 2] = [10249, 10256];
pub const CONTROL_PLANE: [u16; 6] = [API_PORT, ETCD_PORT, PEER_PORT, 2381, 10257, 10259];

/// Whether a node holds it until its pods have been ended.
pub fn is_a_nodes(port: u16) -> bool {
    KUBELET.contains(&port) || KUBE_PROXY.contains(&port) || CONTROL_PLANE.contains(&port)
}
