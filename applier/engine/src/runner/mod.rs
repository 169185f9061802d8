//! Takes a plan from review to record, for every command that changes hosts.

mod cause;
mod operation;
mod run;
mod schedule;

pub use cause::{Cause, reword};
pub use operation::{Executor, Operation};
pub use run::{Delivered, Report, RunInfo, RunOptions, run_plan};
