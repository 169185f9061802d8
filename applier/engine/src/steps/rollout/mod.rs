//! Performs the steps that change a working node.
//!
//! Each takes a checkpoint on the host first. That marks the change as unfinished, for a later run to resume,
//! and keeps copies of the files that it replaces, for the node to go back to.

pub mod addons;
mod checkpoint;
pub mod collect;
pub mod control_plane;
pub mod drain;
pub mod kube_proxy;
pub mod lvscare;
pub mod restart;
mod scheduling;
pub mod settings;
pub mod static_pods;
pub mod switch;
pub mod take_over;
mod undo;
mod workload;

pub use undo::roll_back_after;
