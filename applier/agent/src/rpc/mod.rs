//! The conversation with the operator.

mod reply;
pub mod serve;
mod session;
