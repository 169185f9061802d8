//! The host's share of running Kubernetes.

mod certificates;
pub mod client;
pub mod components;
pub mod etcd_guard;
pub mod etcd_restore;
pub mod http;
pub mod kubeadm;
pub mod node_watch;
pub mod probe;
pub mod renewal;
pub mod snapshot;
pub mod vitals;
