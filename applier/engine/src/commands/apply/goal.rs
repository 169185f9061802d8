//! How far a run takes a bundle.

use crate::observe::preflight::Scope;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Only deliver and verify.
    Stage,
    Apply,
    /// Take over the nodes of a cluster that kbundle did not create.
    Adopt,
}

/// What a run of the sequence is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Command(Goal),
    /// The second half of `restore`. The add-ons stay as the backup has them.
    Rejoin,
}

impl Purpose {
    /// Whether the cluster must work afterwards.
    pub fn converges(self) -> bool {
        match self {
            Self::Command(Goal::Apply) | Self::Rejoin => true,
            Self::Command(Goal::Stage | Goal::Adopt) => false,
        }
    }

    pub fn scope(self) -> Scope {
        match self {
            Self::Command(Goal::Stage) => Scope::Delivery,
            Self::Command(Goal::Adopt) => Scope::Adoption,
            Self::Command(Goal::Apply) | Self::Rejoin => Scope::Install,
        }
    }
}
