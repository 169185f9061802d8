//! The host's share of running Kubernetes.

pub mod certificates;
pub mod cis;
pub mod client;
pub mod components;
pub mod control_plane;
pub mod detour;
pub mod etcd;
pub mod etcd_guard;
pub mod etcd_image;
pub mod etcd_restore;
pub mod http;
pub mod kubeadm;
pub mod moving;
pub mod node_watch;
pub mod probe;
pub mod renewal;
pub mod validity;
pub mod vitals;
