//! Looks at the host and changes nothing.

mod data;
pub mod drop_ins;
mod gather;
mod kernel;
mod kubernetes;
mod leftovers;
mod reading;
pub mod resolver;

pub use gather::{directory, gather};
pub use kernel::swap_is_on;
pub use kubernetes::{components, etcd_directory, kubernetes_files};
pub use reading::command_line;
pub use resolver::servers;
