//! The index: which pack holds which bytes.

use serde::{Deserialize, Serialize};

use crate::Blob;

/// One zstd frame that decodes, alone, to its segments in order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pack {
    pub compressed: Blob,
    pub segments: Vec<Segment>,
}

/// A run of a blob's bytes. A large blob spans packs, in the index's order and with rising offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Segment {
    pub blob: Blob,
    pub offset: u64,
    pub length: u64,
}
