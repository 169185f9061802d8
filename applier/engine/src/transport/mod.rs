//! Reaches hosts: one SSH connection, one sudo and one agent for each.

mod agent;
mod agent_programs;
mod askpass;
mod bootstrap;
mod connection;
mod denial;
mod master;
mod passwords;
mod ssh;

pub use agent::{Agent, Disconnected};
pub use connection::{Connection, Transport};
pub use denial::{Denial, Refusal, describe_keys};
pub use passwords::Passwords;
