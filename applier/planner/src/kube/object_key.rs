//! The name by which an add-on's record lists an object.

use std::fmt;

use kbundle_addons::ObjectName;
use serde::{Deserialize, Serialize};

/// A namespace and `KIND.GROUP/NAME`. An object that has no namespace stands under its add-on's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectKey(String, String);

impl ObjectKey {
    pub fn new(name: &ObjectName, default_namespace: &str) -> Self {
        let namespace = name.namespace.as_deref().unwrap_or(default_namespace);
        Self(
            namespace.to_owned(),
            format!("{}.{}/{}", name.kind, name.group, name.name),
        )
    }

    pub fn namespace(&self) -> &str {
        &self.0
    }

    fn kind_and_group(&self) -> (&str, &str) {
        let (both, _) = self.1.split_once('/').unwrap_or_default();
        both.split_once('.').unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.kind_and_group().0
    }

    pub fn group(&self) -> &str {
        self.kind_and_group().1
    }

    pub fn name(&self) -> &str {
        self.1.split_once('/').unwrap_or_default().1
    }

    /// Whether they name one object, if its kind has no namespaces.
    pub fn has_name_of(&self, other: &Self) -> bool {
        self.1 == other.1
    }

    pub fn is_workload(&self) -> bool {
        self.group() == "apps" && ["DaemonSet", "Deployment", "StatefulSet"].contains(&self.kind())
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind(), self.0, self.name())
    }
}
