//! Takes a plan from review to record, for every command that changes hosts.

mod run;
mod schedule;

pub use run::{Control, Delivered, Occasion, Report, conduct};
pub use schedule::Performer;
