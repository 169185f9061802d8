//! How far a run takes a bundle.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Only deliver and verify.
    Stage,
    Apply,
    /// Take over the nodes of a cluster that kbundle did not create.
    Adopt,
}
