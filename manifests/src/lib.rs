//! The files people write: `kbundle.toml` and `hosts.toml`.

mod check;
pub mod inventory;
pub mod limits;
mod lock_file;
pub mod manifest;
pub mod schema;
mod source;
pub mod starter;

pub use check::Check;
pub use kbundle_yaml as yaml;
pub use lock_file::{lock_path, lock_text, parse_lock};
pub use manifest::Manifest;
pub use source::{Error, Source};
