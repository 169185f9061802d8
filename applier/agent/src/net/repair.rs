//! A change that brings the kernel's network state back to what it should be.

use anyhow::{Context, Result, bail};

/// One way in which the kernel differs from what is wanted, with its cure.
pub struct Repair {
    pub difference: String,
    cure: Box<dyn FnOnce() -> Result<()>>,
}

impl Repair {
    pub fn new(difference: String, cure: impl FnOnce() -> Result<()> + 'static) -> Self {
        Self {
            difference,
            cure: Box::new(cure),
        }
    }

    /// A repair that fails, for a difference that only the operator can cure.
    pub fn impossible(difference: String, reason: anyhow::Error) -> Self {
        Self::new(difference, || Err(reason))
    }

    pub fn make(self) -> Result<()> {
        (self.cure)().context(self.difference)
    }
}

pub fn make_all(parts: Vec<Result<Vec<Repair>>>) -> Result<()> {
    let mut failures = Vec::new();
    for part in parts {
        match part {
            Ok(repairs) => {
                failures.extend(repairs.into_iter().filter_map(|repair| repair.make().err()))
            }
            Err(failure) => failures.push(failure),
        }
    }
    if failures.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> = failures
        .iter()
        .map(|failure| format!("{failure:#}"))
        .collect();
    bail!(lines.join("\n"))
}
