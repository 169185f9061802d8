//! What kbundle records on the host.

pub mod baseline;
pub mod checkpoint;
#[cfg(test)]
mod format_tests;
mod rebuild;
pub mod receipt;
pub mod runs;
