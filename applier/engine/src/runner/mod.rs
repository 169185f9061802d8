//! Takes a plan from review to record, for every command that changes hosts.

mod cause;
mod consent;
mod operation;
mod run;
mod schedule;

pub use cause::{Cause, HookFailed, reword};
pub use operation::{Executor, Operation};
pub use run::{Delivered, Report, RunInfo, RunOptions, run_plan};
