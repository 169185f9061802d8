//! What each step of `apply` does.

mod addon;
pub mod backup;
mod context;
mod credentials;
mod deliver;
mod dns;
mod etcd;
mod hooks;
mod install;
pub mod join;
pub mod kubeadm;
mod logs;
mod nodes;
mod outdated;
mod probe;
pub mod readdress;
pub mod reboot;
pub mod renewal;
mod rollout;
pub mod rotate;
mod safeguards;
mod secrets_key;
mod table;

pub use context::ApplyContext;
pub use deliver::Delivery;
pub use table::operation;
