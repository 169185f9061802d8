//! What commands print and write.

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
pub mod ui;
