//! The hosts as they are, and the cluster as it should be.

mod addon;
mod certificate;
pub mod data_dirs;
mod desired;
pub mod facts_request;
mod health;
mod host;
pub mod identity;
mod intent;
pub mod membership;
mod minor;
mod node;
pub mod outage;
pub mod ports;
mod runtime;
mod settings;

pub use addon::{LeavingAddon, Note, PendingAddon, Pruning, SiteValues};
pub use certificate::{Certificate, State};
pub use desired::DesiredState;
pub use health::HostHealth;
pub use host::{HostId, ObservedHost};
pub use intent::{Adoption, Intent, Snapshot};
pub use minor::Minor;
pub use node::{JoinState, Node};
pub use ports::KUBELET_PORT;
pub use runtime::{Runtime, RuntimeKind, containerd_version, cri_setting, data_dirs_of};
pub use settings::{Settings, default_vip, has_own_encryption, installs_a_network};
