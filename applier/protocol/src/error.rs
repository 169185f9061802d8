//! Why a call failed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Secret;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentError {
    pub kind: ErrorKind,
    /// For people. It may quote a program's output.
    pub message: Secret,
}

/// The failures that the operator's side tells apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// Bytes did not match their digest, and were deleted.
    Corrupt,
    /// A TLS handshake failed over a certificate's dates.
    CertificateExpired,
    NoSpace,
    Other,
}

impl AgentError {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: format!("{message:#}").into(),
        }
    }
}

impl fmt::Display for AgentError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message.expose())
    }
}

impl std::error::Error for AgentError {}

/// Why a TCP connection failed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConnectError {
    /// The other end answered that nothing listens there.
    pub refused: bool,
    pub message: String,
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
