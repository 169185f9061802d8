//! How a command fails.

use std::io;

use kbundle_bundles::{Error, Problem};

/// The process's exit status.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// Failed, perhaps part-way.
    Failed = 1,
    /// The arguments, or a file that people write, make no sense.
    Misuse = 2,
    /// A check said no, and nothing was changed.
    Refused = 3,
}

/// Any error converts to one with [`Status::Failed`].
#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub error: anyhow::Error,
}

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

impl Failure {
    pub fn misuse(error: impl Into<anyhow::Error>) -> Self {
        Self {
            status: Status::Misuse,
            error: error.into(),
        }
    }

    /// Refused if a bundle is at fault, else failed.
    pub fn of_bundle(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            None
            | Some(Error {
                problem: Problem::Io(_),
                ..
            }) => error.into(),
            Some(_) => Self::refused(error),
        }
    }

    /// For an input that did not open: misuse if there is no such file, else refused.
    pub fn unopened(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        let cause = match error.downcast_ref() {
            Some(Error {
                problem: Problem::Io(cause),
                ..
            }) => Some(cause),
            _ => error.downcast_ref::<io::Error>(),
        };
        match cause.map(io::Error::kind) {
            Some(io::ErrorKind::NotFound) => Self::misuse(error),
            _ => Self::refused(error),
        }
    }

    pub fn refused(error: impl Into<anyhow::Error>) -> Self {
        Self {
            status: Status::Refused,
            error: error.into(),
        }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self {
            status: Status::Failed,
            error: error.into(),
        }
    }
}
