//! The typed messages between the operator's kbundle and the agent on a host.

mod network;

pub use network::*;
