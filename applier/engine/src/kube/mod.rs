//! Reads and changes the running cluster, through any control plane that answers.

pub mod admission;
pub mod api;
pub mod dns;
pub mod drain;
pub mod election;
pub mod etcd;
pub mod kube_proxy;
mod lease;
pub mod node_access;
pub mod path;
pub mod placement;
pub mod quorum;
mod reading;
mod requests;
pub mod resources;
pub mod watch;

pub use lease::{await_kubelet, await_reconnection};
pub use reading::{read, state};
pub use requests::{
    RECORD, UNFINISHED_RESTORE, config_map, coredns, delete_node, entry, forget_restore,
    kube_proxy_set, node, nodes, pods_on, tokens, write_loaded, write_record,
};
