//! What the Kubernetes API and etcd return, and the rules that follow from it.

pub mod admission;
pub mod budgets;
pub mod dns;
mod endpoint;
pub mod etcd;
pub mod kube_proxy;
mod loaded;
mod node_pods;
mod object_key;
pub mod objects;
mod record;
pub mod room;
pub mod scheduling;
mod state;

pub use endpoint::{ApiEndpoint, ETCD_PORT};
pub use loaded::Loaded;
pub use node_pods::{EMPTY_DIRS, NodePods};
pub use object_key::ObjectKey;
pub use record::{Overlay, Record};
pub use state::ClusterState;
