//! The built-in keeper of the VIP through which workers reach the API servers.

mod balancer;
mod flags;
mod health;
mod ipvs;
pub mod ipvs_messages;
mod keeper;
mod kernel;
mod log;
mod nftables;
mod probe;
mod reading;

pub use flags::Flags;
pub use ipvs::remove_virtual_servers;
pub use keeper::run;
pub use kernel::kernel_has_ipvs;
pub use reading::backends;
