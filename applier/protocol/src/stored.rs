//! What hosts and clusters store, each kind with a version of its own.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{ApiName, HostFile, ImageSet, PodRoute, Receipt, RunRecord, Share, SystemSettings};

/// Something that a later release must be able to read.
pub trait Stored: Serialize + DeserializeOwned {
    /// Raise it for a change that an earlier release would misread, and migrate the older ones in [`Self::parse`].
    const FORMAT: u32;

    fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        let found: Versioned<Value> = serde_json::from_slice(json)?;
        if found.format != Self::FORMAT {
            return Err(Unreadable::Newer(found.format));
        }
        Ok(crate::json::from_value(found.content)?)
    }

    fn versioned(&self) -> Versioned<&Self> {
        Versioned {
            format: Self::FORMAT,
            content: self,
        }
    }
}

/// The form in which it is written.
#[derive(Debug, Serialize, Deserialize)]
pub struct Versioned<T> {
    pub format: u32,
    pub content: T,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format {0}, from a newer kbundle: use that one")]
    Newer(u32),
    #[error("it is damaged: {0}")]
    Damaged(serde_json::Error),
}

impl From<serde_json::Error> for Unreadable {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error)
    }
}

impl Stored for ApiName {
    const FORMAT: u32 = 1;
}

impl Stored for ImageSet {
    const FORMAT: u32 = 1;
}

impl Stored for Receipt {
    const FORMAT: u32 = 1;
}

impl Stored for Share {
    const FORMAT: u32 = 1;
}

impl Stored for SystemSettings {
    const FORMAT: u32 = 1;
}

impl Stored for Vec<PodRoute> {
    const FORMAT: u32 = 1;
}

impl Stored for Vec<RunRecord> {
    const FORMAT: u32 = 1;
}

/// Sources that may reach pods.
impl Stored for BTreeSet<IpNet> {
    const FORMAT: u32 = 1;
}

impl HostFile {
    pub fn stored(path: &str, content: impl Stored) -> Self {
        let json = serde_json::to_string_pretty(&content.versioned())
            .expect("maps with text keys always serialise");
        Self::public(path, json + "\n")
    }
}
