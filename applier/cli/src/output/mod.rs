//! What commands print and write.

mod board;
pub mod build_progress;
mod deliveries;
pub mod destination;
pub mod metrics;
pub mod overwriting;
mod plan;
pub mod progress;
pub mod report;
mod run_log;
mod spool;
pub mod table;
#[cfg(test)]
mod terminal_tests;
pub mod ui;
pub mod wrap;
