//! Which hosts an artifact goes to.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::names;

/// The roles and groups that get an artifact. Empty means every host.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Audience(#[serde(deserialize_with = "names::word_set")] pub BTreeSet<String>);

impl Audience {
    pub fn control_planes() -> Self {
        Self(["control-plane".to_owned()].into())
    }

    /// The hosts that either addresses.
    pub fn union(&self, other: &Self) -> Self {
        if self.is_everyone() || other.is_everyone() {
            return Self::default();
        }
        Self(&self.0 | &other.0)
    }

    pub fn is_everyone(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a host with this role and these groups is addressed.
    pub fn includes<'a>(&self, mut role_and_groups: impl Iterator<Item = &'a str>) -> bool {
        self.is_everyone() || role_and_groups.any(|name| self.0.contains(name))
    }
}

impl fmt::Display for Audience {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_everyone() {
            return f.write_str("all");
        }
        f.write_str(&Vec::from_iter(self.0.iter().map(String::as_str)).join(","))
    }
}
