//! Brings artifacts into the store, from upstream or from disk.

pub mod chart;
mod compression;
pub mod download;
pub mod fill;
pub mod image_source;
pub mod local;
pub mod pinned;
pub mod programs;
mod tar_limits;
pub mod tools;
