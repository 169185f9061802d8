//! How a node differs from what it should be.

pub mod bundle;
pub mod change;
pub mod damage;
mod node;
pub mod rebuilt;
pub mod static_pods;

pub use node::{NodeDiff, mounted_by_others};
