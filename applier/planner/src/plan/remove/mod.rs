//! The plan of `remove`.

mod steps;
mod target;

pub use steps::{Task, plan, warnings};
pub use target::{Target, harm, member_ids, stays};
