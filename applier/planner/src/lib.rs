//! Decides what a command does, and does none of it: this crate has no I/O, no clock and no runtime.
//!
//! `model` says what is there and what should be, `render` what each host must hold, and `diff` how it differs.
//! `checks` finds what blocks a run, and `plan` turns the differences into steps.
#![cfg_attr(
    test,
    allow(clippy::disallowed_methods, reason = "tests read their input")
)]

pub mod addons;
pub mod checks;
pub mod diff;
pub mod kube;
pub mod model;
pub mod plan;
mod problem;
pub mod render;
pub mod secrets;
#[cfg(test)]
mod tests;
pub mod text;

/// The parsers of what a host's programs print, for fuzzing.
pub mod parsers {
    pub use crate::{
        checks::leftovers::{forwarding::closed, policy_routing::diverts},
        render::site_containerd::with_setting,
    };
}

pub use problem::Problem;
