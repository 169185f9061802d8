//! Which key each Secret was written with, and which keys each API server has read.

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_protocol::paths;
use serde_json::{Value, json};

use crate::{
    Host, World,
    store::{name, text},
};

impl Host {
    /// An API server reads its keys only as it starts.
    pub(crate) fn read_keys(&mut self) {
        let is_named = self
            .pod("kube-apiserver")
            .is_some_and(|it| it.flag("encryption-provider-config").is_some());
        let config: Value = self
            .text(paths::ENCRYPTION_CONFIG)
            .filter(|_| is_named)
            .and_then(|it| serde_json::from_str(it).ok())
            .unwrap_or_default();
        self.providers = config["resources"][0]["providers"]
            .as_array()
            .cloned()
            .unwrap_or_default();
    }

    /// Null is the clear.
    pub(crate) fn writing_key(&self) -> Value {
        self.providers
            .first()
            .map_or(Value::Null, |it| it["secretbox"]["keys"][0].clone())
    }

    fn can_read(&self, secret: &Value) -> bool {
        let mut keys = self
            .providers
            .iter()
            .filter_map(|it| it["secretbox"]["keys"].as_array())
            .flatten();
        secret["key"].is_null() || keys.any(|key| *key == secret["key"])
    }
}

impl World {
    pub(crate) fn note_unreadable_secrets(&mut self) {
        for (index, host) in self.hosts.iter().enumerate() {
            let mut secrets = self
                .served_by(index)
                .into_iter()
                .flat_map(|it| self.clusters[it].store.all("secrets"));
            if let Some(secret) = secrets.find(|it| !host.can_read(it)) {
                self.violations.push(format!(
                    "{} cannot read the Secret {}",
                    host.name,
                    name(secret)
                ));
            }
        }
    }

    /// The names of the keys that the serving cluster's Secrets have.
    pub fn keys_in_use(&self) -> std::collections::BTreeSet<String> {
        let secrets = self
            .serving()
            .into_iter()
            .flat_map(|it| self.clusters[it].store.all("secrets"));
        secrets
            .map(|it| text(&it["key"]["name"]).to_owned())
            .collect()
    }

    /// As etcd lists them.
    pub(crate) fn stored_secrets(&self, cluster: usize) -> Value {
        let entry = |secret: &Value| {
            let key = format!(
                "/registry/secrets/{}/{}",
                text(&secret["metadata"]["namespace"]),
                name(secret)
            );
            let value = format!("k8s:enc:secretbox:v1:{}:", text(&secret["key"]["name"]));
            json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)})
        };
        json!({"kvs": Vec::from_iter(self.clusters[cluster].store.all("secrets").map(entry))})
    }
}
