//! The API server's keys for Secrets at rest.

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::{HostFile, paths};
use serde_json::{Value, json};

use crate::text;

/// It has no `Debug`, so that it is never printed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Each new key has the next.
    pub number: u32,
    secret: String,
}

impl Key {
    pub fn new(number: u32, secret: [u8; 32]) -> Self {
        Self {
            number,
            secret: BASE64_STANDARD.encode(secret),
        }
    }

    pub fn name(&self) -> String {
        format!("key{}", self.number)
    }

    /// How a value in etcd begins that was written with it.
    pub fn prefix(&self) -> String {
        format!("k8s:enc:secretbox:v1:{}:", self.name())
    }
}

/// An API server's configuration. It reads with any of the keys, and reads what is in the clear.
#[derive(Clone, PartialEq)]
pub struct Keyring {
    pub keys: Vec<Key>,
    /// It writes with the first key, and otherwise in the clear.
    pub encrypts: bool,
}

impl Keyring {
    pub fn of(key: Key) -> Self {
        Self {
            keys: vec![key],
            encrypts: true,
        }
    }

    pub fn writer(&self) -> Option<&Key> {
        self.keys.first().filter(|_| self.encrypts)
    }

    fn document(&self) -> Value {
        let keys = Vec::from_iter(
            self.keys
                .iter()
                .map(|key| json!({"name": key.name(), "secret": key.secret})),
        );
        let mut providers = [
            json!({"secretbox": {"keys": keys}}),
            json!({"identity": {}}),
        ];
        if !self.encrypts {
            providers.reverse();
        }
        json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": providers}],
        })
    }

    pub fn file(&self) -> HostFile {
        HostFile::private(paths::ENCRYPTION_CONFIG, text::json(&self.document()))
    }

    /// `None` for any file that kbundle would not have written.
    pub fn parse(text: &str) -> Option<Self> {
        let document: Value = serde_json::from_str(text).ok()?;
        let providers = document["resources"][0]["providers"].as_array()?;
        let place = providers
            .iter()
            .position(|it| it["secretbox"].is_object())?;
        let key = |key: &Value| {
            Some(Key {
                number: key["name"].as_str()?.strip_prefix("key")?.parse().ok()?,
                secret: key["secret"].as_str()?.to_owned(),
            })
        };
        let keys = providers[place]["secretbox"]["keys"]
            .as_array()?
            .iter()
            .map(key)
            .collect::<Option<_>>()?;
        Some(Self {
            keys,
            encrypts: place == 0,
        })
        .filter(|it| !it.keys.is_empty() && it.document() == document)
    }
}
