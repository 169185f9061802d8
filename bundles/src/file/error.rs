//! Why a bundle can't be used.

use std::{io, path::PathBuf};

/// A problem with one file: a bundle, one of its parts, or its signature.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(io::Error),
    #[error("not a bundle, or its first header is damaged: it does not start with an index")]
    NotABundle,
    #[error("this is a later part of a split bundle; name the first, which ends in .001")]
    LaterPart,
    #[error("{0}; use a newer kbundle")]
    TooNew(String),
    #[error("truncated: {0}; copy it again")]
    Truncated(String),
    #[error("this part is missing{0}; put all parts in one directory")]
    MissingPart(&'static str),
    #[error("damaged: {0}; copy it again")]
    Damaged(String),
    /// The bytes are as their writer meant them, but break the format's rules.
    #[error("invalid: {0}; build it again with `kbundle build`")]
    Invalid(String),
    #[error("{0}")]
    Signature(String),
}

impl Problem {
    pub(crate) fn at(self, path: impl Into<PathBuf>) -> Error {
        Error {
            path: path.into(),
            problem: self,
        }
    }
}
