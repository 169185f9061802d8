//! A secret's serde form: sealed within a frame, and plain text everywhere else.
//!
//! Hosts keep digests of the plain form, so it must not change.

use std::cell::RefCell;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::Secret;
use crate::frame::{Keys, damaged};

thread_local! {
    static KEYS: RefCell<Option<Keys>> = const { RefCell::new(None) };
}

/// Runs `work` with the secrets that it writes or reads sealed by these keys, or by none.
pub fn with_keys<T>(keys: Option<&Keys>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Keys>);
    impl Drop for Restore {
        fn drop(&mut self) {
            KEYS.set(self.0.take());
        }
    }
    let _restore = Restore(KEYS.replace(keys.cloned()));
    work()
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Framed {
    Sealed {
        sealed: String,
    },
    /// The text of a file that anyone on the host may read.
    Plain(String),
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(keys) = KEYS.with_borrow(Clone::clone) else {
            return self.0.serialize(serializer);
        };
        let bytes = keys.seal(self.0.as_bytes()).map_err(ser::Error::custom)?;
        let sealed = BASE64_STANDARD.encode(bytes);
        Framed::Sealed { sealed }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(keys) = KEYS.with_borrow(Clone::clone) else {
            return String::deserialize(deserializer).map(Self);
        };
        let text = match Framed::deserialize(deserializer)? {
            Framed::Sealed { sealed } => open(&keys, &sealed),
            Framed::Plain(text) => Some(text),
        };
        text.map(Self).ok_or_else(|| de::Error::custom(damaged()))
    }
}

fn open(keys: &Keys, sealed: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(sealed).ok()?;
    String::from_utf8(keys.open(bytes).ok()?).ok()
}
