//! `apply`, `stage` and `adopt`.

mod goal;
mod rescue;
mod sealos;
mod sequence;
mod verify;

pub use goal::Goal;
pub use sequence::{Options, Origin, apply, rejoin, run_info};
