//! How a command fails.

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

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub fn misuse(error: impl Into<anyhow::Error>) -> Self {
        Self {
            status: Status::Misuse,
            error: error.into(),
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
