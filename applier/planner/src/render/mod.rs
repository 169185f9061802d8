//! What each host must hold: files, units, programs, images and kubeadm's input.

pub mod artifacts;
pub mod cis;
mod containerd;
pub mod diff;
pub mod encryption;
pub mod extras;
mod files;
pub mod guards;
pub mod kubeadm;
pub mod kubelet;
pub mod labels_and_taints;
mod maintenance;
mod merge;
pub mod mirrors;
pub mod mounts;
pub mod overlay;
pub(crate) mod site_containerd;

mod parts;
pub mod pod_network;
pub mod registry;
pub mod selinux;
mod system;
mod unit;
pub mod vip;

pub use files::joined;
pub use parts::{mounted_files, parts};
pub use system::{api_name, changes as system_changes};
