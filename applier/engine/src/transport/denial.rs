//! Why a host gave no connection.

use std::collections::BTreeMap;

/// Why there is no connection.
#[derive(Debug, Clone)]
pub enum Denial {
    /// Nothing answers. The other hosts can go on.
    Unreachable(String),
    UnknownKey(HostKey),
    Refused(Refusal),
}

impl From<Refusal> for Denial {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Denial {
    pub fn refused(cause: impl ToString, remedy: impl ToString) -> Self {
        Refusal::new(cause, remedy).into()
    }
}

/// What only the operator can put right.
#[derive(Debug, Clone)]
pub struct Refusal {
    pub cause: String,
    pub remedy: String,
}

impl Refusal {
    pub fn new(cause: impl ToString, remedy: impl ToString) -> Self {
        Self {
            cause: cause.to_string(),
            remedy: remedy.to_string(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostKey {
    pub host: String,
    /// Its type and SHA-256.
    pub fingerprint: String,
}

/// The fingerprints as a table, each host once.
pub fn describe_keys<'a>(keys: impl IntoIterator<Item = &'a HostKey>) -> String {
    let keys: BTreeMap<_, _> = keys
        .into_iter()
        .map(|key| (&key.host, &key.fingerprint))
        .collect();
    let width = keys.keys().map(|host| host.len()).max().unwrap_or(0);
    keys.iter()
        .map(|(host, fingerprint)| format!("\n  {host:width$}  {fingerprint}"))
        .collect()
}
