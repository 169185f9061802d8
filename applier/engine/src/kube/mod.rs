//! Reads and changes the running cluster, through any control plane that answers.

pub mod admission;
pub mod api;
pub mod dns;
pub mod drain;
pub mod etcd;
pub mod kube_proxy;
mod lease;
pub mod placement;
pub mod quorum;
mod reading;
mod requests;
pub mod resources;

pub use lease::Lease;
pub use reading::{read, state};
pub use requests::{
    COREDNS, KUBE_PROXY, NODES, SYSTEM_CONFIG_MAPS, SYSTEM_PODS, SYSTEM_SECRETS,
    UNFINISHED_RESTORE, delete_node, forget_restore, nodes, pods_on, tokens, write_record,
};
