//! What each step of `apply` does.

mod addon;
mod context;
mod credentials;
mod deliver;
mod dns;
mod hooks;
mod install;
pub mod join;
pub mod kubeadm;
mod nodes;
mod outdated;
mod probe;
pub mod reboot;
mod rollout;
mod safeguards;
mod table;

pub use context::ApplyContext;
pub use credentials::issue_token;
pub use deliver::Delivery;
pub use table::operation;
