//! Takes a plan from review to record, for every command that changes hosts.

mod run;
mod schedule;

pub use run::{Delivered, Report, RunInfo, RunOptions, run_plan};
pub use schedule::Executor;
