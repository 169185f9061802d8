//! The objects in one etcd.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct Store {
    /// By plural, and then by namespace and name.
    kinds: BTreeMap<String, BTreeMap<(String, String), Value>>,
    revision: u64,
}

pub const SYSTEM: &str = "kube-system";

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// So many seconds after the epoch, as the API writes it.
pub fn time(seconds: u64) -> String {
    humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
        .to_string()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// A JSON merge patch.
pub fn merge(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else {
        return *target = patch;
    };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => _ = target.as_object_mut().unwrap().remove(&key),
            value => merge(&mut target[key], value),
        }
    }
}

impl Store {
    pub fn get(&self, plural: &str, namespace: &str, name: &str) -> Option<&Value> {
        self.kinds
            .get(plural)?
            .get(&(namespace.to_owned(), name.to_owned()))
    }

    pub fn all(&self, plural: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.kinds
            .get(plural)
            .into_iter()
            .flat_map(BTreeMap::values)
    }

    /// Makes the object, or merges into it.
    pub fn put(&mut self, plural: &str, namespace: &str, name: &str, patch: Value) -> &Value {
        self.revision += 1;
        let revision = self.revision.to_string();
        let objects = self.kinds.entry(plural.to_owned()).or_default();
        let object = objects.entry((namespace.to_owned(), name.to_owned())).or_insert_with(|| {
            json!({"metadata": {"name": name, "namespace": namespace, "uid": revision, "creationTimestamp": time(self.revision)}})
        });
        merge(object, patch);
        object["metadata"]["resourceVersion"] = revision.into();
        object
    }

    /// Leaves the object's version alone, as a client that only retries on a conflict cannot tell.
    pub fn set_status(&mut self, plural: &str, namespace: &str, name: &str, status: Value) {
        let key = (namespace.to_owned(), name.to_owned());
        if let Some(object) = self
            .kinds
            .get_mut(plural)
            .and_then(|objects| objects.get_mut(&key))
        {
            merge(&mut object["status"], status);
        }
    }

    pub fn delete(&mut self, plural: &str, namespace: &str, name: &str) -> Option<Value> {
        self.kinds
            .get_mut(plural)?
            .remove(&(namespace.to_owned(), name.to_owned()))
    }

    pub fn retain(&mut self, plural: &str, keeps: impl Fn(&Value) -> bool) {
        self.kinds
            .entry(plural.to_owned())
            .or_default()
            .retain(|_, object| keeps(object));
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// A number that this store has not given before.
    pub fn next(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let kinds = self
            .kinds
            .iter()
            .map(|(plural, objects)| (plural, Vec::from_iter(objects)));
        serde_json::to_vec(&(Vec::from_iter(kinds), self.revision)).unwrap()
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (kinds, revision): (Vec<(String, Vec<_>)>, u64) =
            serde_json::from_slice(bytes).unwrap();
        let kinds = kinds
            .into_iter()
            .map(|(plural, objects)| (plural, BTreeMap::from_iter(objects)));
        Self {
            kinds: kinds.collect(),
            revision,
        }
    }
}
