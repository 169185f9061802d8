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

pub use addon::{Due, Note, Pruning, SiteValues};
pub use certificate::{Certificate, State};
pub use desired::Site;
pub use goal::Goal;
pub use health::Examined;
pub use host::{Observed, name_of, node_name, settled_name};
pub use node::{KUBELET_PORT, Node, Standing};
pub use runtime::{Runtime, RuntimeKind, containerd_version, homes};
pub use settings::{Settings, default_vip, installs_a_network};
