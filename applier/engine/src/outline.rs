//! A plan and its deliveries, as people and pipelines see them.

use serde::Serialize;

/// A step's place in its plan. Steps depend only on earlier ones.
pub type StepId = usize;

/// A step as people and pipelines see it.
#[derive(Debug, Clone, Serialize)]
pub struct Outline {
    pub id: StepId,
    /// `None` for the cluster as a whole.
    pub host: Option<String>,
    pub name: &'static str,
    pub title: String,
    pub details: Vec<String>,
    pub needs: Vec<StepId>,
    pub after: Vec<StepId>,
    pub disruptive: bool,
}

/// What one host got.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Delivered {
    pub host: String,
    pub ssh_bytes: u64,
    pub relay_bytes: u64,
    /// Without the wait for a turn on the operator's link.
    pub seconds: f64,
    /// The hosts that passed it something.
    pub sources: Vec<String>,
    /// Why it turned from the relay to SSH.
    pub fallback: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct BundleInUse {
    pub id: kbundle_bundles::Digest,
    pub name: String,
    pub version: String,
    pub kubernetes: String,
}

impl std::fmt::Display for BundleInUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {} ({}, Kubernetes {})",
            self.name,
            self.version,
            self.id.short(),
            self.kubernetes
        )
    }
}
