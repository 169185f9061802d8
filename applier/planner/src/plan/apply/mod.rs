//! The plans of `apply`, `stage` and `adopt`.

mod action;
mod extras;
mod head_start;
mod hosts;
mod images;
mod inputs;
mod maintenance;
mod planner;
mod rollout;
mod safeguards;
mod sequence;
mod task;
mod warnings;

pub use action::{Action, CoreAddon, DrainHook, ProbeAfter};
pub use extras::sample_workers;
pub use inputs::inputs;
pub use maintenance::{quota, raises_quota};
pub use rollout::{awaits_workers, is_guarded};
pub use safeguards::{Safeguard, safeguards};
pub use sequence::{adopt, apply, load, prepare, rejoin, stage};
pub use task::{ClusterAction, Task};
