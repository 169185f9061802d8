//! Keeps secrets out of plans, errors and archives.

mod redact;
mod scrub;

pub use redact::redact;
pub use scrub::{Format, Scrubber};
