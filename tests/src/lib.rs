//! The lab: real systemd hosts in namespaces with no route out, and real artifacts served on loopback.
//!
//! Everything here panics on failure, with what went wrong, because its callers are tests.
//! `docs/internals/testing.md` shows how to write one.

mod applying;
mod bare;
pub mod bench;
mod bundle;
mod cache;
mod cgroup;
mod confine;
mod file_server;
mod files;
mod first_manual;
mod guest;
mod hardening;
mod host;
mod inventory;
mod json_shape;
mod lab;
mod network;
mod outside_tools;
mod plain_kubeadm;
mod pod;
mod process;
mod registry;
mod site;
mod stepping;
mod traffic;
mod upstream;
mod vendor;
mod vm;
mod wait;

pub use bundle::{bundle_of, bundle_with, first_release, kbundle_bin, standard_bundle};
pub use files::Files;
pub use first_manual::first_manual;
pub use guest::{Guest, GuestFiles};
pub use host::Host;
pub use inventory::Inventory;
pub use json_shape::json_shape;
pub use lab::Lab;
pub use outside_tools::{cloud_image, forky_programs, outside_tools, qemu_user};
pub use plain_kubeadm::{
    plain_kubeadm_cluster, plain_kubeadm_cluster_at, plain_kubeadm_cluster_with,
    plain_kubeadm_worker,
};
pub use pod::{Pod, prove_cluster};
pub use process::{Output, Run, Running};
pub use registry::Registry;
pub use stepping::{Stepped, kill_during};
pub use traffic::Traffic;
pub use upstream::{BUSYBOX, Digests, KUBERNETES, RUNC, Upstream};
pub use vendor::Vendor;
pub use vm::Manner;
pub use wait::{retry, wait_until};
