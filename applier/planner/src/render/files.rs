//! Text that several parts write.

use kbundle_protocol::{HostFile, Stored};

use crate::text::json;

pub fn versioned(path: &str, content: impl Stored) -> HostFile {
    HostFile::public(path, json(&content.versioned()))
}

pub fn joined(items: &[impl ToString]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}
