//! Reaches hosts: one SSH connection, one sudo and one agent for each.

mod agent;
mod agent_programs;
mod askpass;
mod bootstrap;
mod connection;
mod denial;
mod master;
mod passwords;
pub(crate) mod pieces;
mod ssh;

pub use agent::{Agent, Disconnected, Streams};
pub use agent_programs::Agents;
pub use askpass::{ASKPASS_VARIABLE, askpass};
pub use connection::{Connection, Transport};
pub use denial::{Denial, HostKey, Refusal, describe_keys};
pub(crate) use master::tie_to_this_process;
pub use passwords::Passwords;
pub use ssh::Dialer;
