//! The typed messages between the operator's kbundle and the agent on a host.
//!
//! Both ends come from one [`RELEASE`], so messages carry no version. What hosts keep on disk does:
//! see [`Stored`].

pub mod backup;
mod calls;
pub mod edits;
mod error;
mod extras;
mod facts;
pub mod frame;
mod health;
mod images;
mod json;
mod maintenance;
mod manifest_edit;
mod network;
mod part;
pub mod paths;
mod peers;
mod receipt;
mod recovery;
mod secret;
mod settings;
mod static_pod;
mod stored;
mod unfinished;

pub use calls::*;
pub use error::*;
pub use extras::*;
pub use facts::*;
pub use health::*;
pub use images::*;
pub use maintenance::*;
pub use manifest_edit::*;
pub use network::*;
pub use part::*;
pub use peers::*;
pub use receipt::*;
pub use recovery::*;
pub use secret::Secret;
pub use settings::*;
pub use static_pod::*;
pub use stored::*;
pub use unfinished::Unfinished;

/// kubeadm's name for a cluster that is given none.
pub const DEFAULT_CLUSTER_NAME: &str = "kubernetes";
/// The default pod network's.
pub const BRIDGE: &str = "cni0";
pub const KUBELET_PORT: u16 = 10250;

/// It stands in every agent's file, where kbundle can look for it without running a foreign program.
pub const RELEASE: &str = concat!("(of kbundle ", env!("CARGO_PKG_VERSION"), ")");
