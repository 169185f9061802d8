//! The files people write: `kbundle.toml` and `hosts.toml`.

mod source;

pub use source::{Error, Source};
