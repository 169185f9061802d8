//! A name for a new cluster, so that `--confirm NAME` fits no other.

use std::hash::{BuildHasher, RandomState};

/// kubeadm's, Kubespray's and KubeKey's, which nobody chose.
pub const DEFAULTS: [&str; 3] = ["kubernetes", "cluster.local", "kubekey"];

pub fn unique(stem: &str) -> String {
    // The system's randomness seeds it, which is enough for what is no secret.
    let random = RandomState::new().hash_one(stem);
    format!("{stem}-{:06x}", random & 0xff_ffff)
}
