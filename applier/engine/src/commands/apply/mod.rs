//! `apply`, `stage` and `adopt`.

mod rescue;
mod sealos;
mod sequence;
mod verify;

pub use sequence::{Options, Origin, apply, converge, run_info};
