//! Keeps secrets out of plans, errors and archives.

mod redact;
mod scrub;

pub use redact::{hide, redact};
pub use scrub::{Format, Scrubber, shown};
