//! Simulated hosts, API servers and etcd membership, behind the engine's own transport and on paused time.
//!
//! It models state, not what programs print. So it tests kbundle's logic, and the lab tests the real programs.

mod agent;
mod api;
mod backups;
mod bundles;
mod certificates;
mod cluster;
mod commands;
mod controllers;
mod data;
mod elections;
mod encryption;
mod etcd;
mod fault;
mod findings;
mod fleet;
mod foreign;
mod host;
mod kubeadm;
mod kubectl;
mod network;
mod simulation;
mod soundness;
mod store;
mod transport;
mod world;

pub use bundles::Release;
pub use commands::{Command, Outcome};
pub use fault::{Fault, Moment};
pub use fleet::{Size, Traffic};
pub use host::{File, Host};
pub use simulation::Simulation;
pub use world::World;

/// Why a simulated program or call failed.
type Result<T> = std::result::Result<T, String>;
