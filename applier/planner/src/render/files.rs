//! Text that several parts write.

use kbundle_protocol::{HostFile, Versioned};
use serde::Serialize;

use crate::text::json;

pub fn versioned(path: &str, content: impl Serialize) -> HostFile {
    HostFile::public(path, json(&Versioned::new(content)))
}

pub fn joined(items: &[impl ToString]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}
