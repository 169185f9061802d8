//! The content-addressed store, and the ways into and out of it.

mod blobs;
pub mod collect;
pub mod pieces;
pub mod transfer;

pub use blobs::{Store, length};
