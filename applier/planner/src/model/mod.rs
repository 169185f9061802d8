//! The hosts as they are, and the cluster as it should be.

mod addon;
mod certificate;
pub mod data_dirs;
mod desired;
pub mod facts_request;
mod goal;
mod health;
mod host;
pub mod identity;
pub mod membership;
mod node;
mod runtime;
mod settings;

pub use addon::{Note, PendingAddon, Pruning, SiteValues};
pub use certificate::{Certificate, State};
pub use desired::DesiredState;
pub use goal::Goal;
pub use health::HostHealth;
pub use host::{ObservedHost, name_of, node_name, settled_name};
pub use node::{JoinState, KUBELET_PORT, Node};
pub use runtime::{Runtime, RuntimeKind, containerd_version, data_dirs_of};
pub use settings::{Settings, default_vip, installs_a_network};
