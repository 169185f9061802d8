//! Tells whether one form of a CRD is older than another.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::kube::objects::{items, text};

/// Whether a CRD is older than the live one.
/// It lacks a field or a later version that `live` has, and brings nothing new. The API would drop those from stored objects.
pub fn is_older(new: &Value, live: &Value) -> bool {
    has_more(live, new) && !has_more(new, live)
}

/// `one` has a field or a later version that `other` lacks.
pub fn has_more(one: &Value, other: &Value) -> bool {
    let others = items(&other["spec"]["versions"]);
    items(&one["spec"]["versions"]).iter().any(|version| {
        match others.iter().find(|it| it["name"] == version["name"]) {
            Some(same) => !fields(version).is_subset(&fields(same)),
            None => others.iter().all(|it| rank(it) < rank(version)),
        }
    })
}

/// Orders `v1alpha1`, `v1beta1`, `v1`, `v2alpha1`.
fn rank(version: &Value) -> (u32, usize, u32) {
    let name = text(&version["name"]);
    let mut numbers = name
        .split(char::is_alphabetic)
        .filter_map(|it| it.parse().ok());
    let stability = ["alpha", "beta", ""]
        .iter()
        .position(|word| name.contains(word));
    (
        numbers.next().unwrap_or(0),
        stability.unwrap_or(0),
        numbers.next().unwrap_or(0),
    )
}

fn fields(version: &Value) -> BTreeSet<String> {
    let (mut found, mut pending) = (
        BTreeSet::new(),
        vec![(String::new(), &version["schema"]["openAPIV3Schema"])],
    );
    while let Some((path, schema)) = pending.pop() {
        for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
            found.insert(format!("{path}.{name}"));
            pending.push((format!("{path}.{name}"), inner));
        }
        let inner = ["items", "additionalProperties"].map(|key| &schema[key]);
        pending.extend(
            inner
                .into_iter()
                .filter(|it| it.is_object())
                .map(|it| (path.clone(), it)),
        );
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn definition(versions: &[(&str, &[&str])]) -> Value {
        let version = |(name, fields): &(&str, &[&str])| {
            let fields = Value::from_iter(fields.iter().map(|&field| (field, json!({}))));
            json!({"name": name, "schema": {"openAPIV3Schema": {"properties": {"spec": {"items": {"properties": fields}}}}}})
        };
        json!({"spec": {"versions": Vec::from_iter(versions.iter().map(version))}})
    }

    #[test]
    fn only_a_loss_without_a_gain_is_older() {
        let live = definition(&[("v1beta1", &["a"]), ("v1", &["a", "b"])]);
        let is_older = |versions| is_older(&definition(versions), &live);
        assert!(is_older(&[("v1beta1", &["a"]), ("v1", &["a"])]));
        assert!(is_older(&[("v1alpha1", &["z"]), ("v1beta1", &["a"])]));
        assert!(
            !is_older(&[("v1", &["a", "b"])]),
            "an old version is retired"
        );
        assert!(!is_older(&[("v1", &["a", "c"])]) && !is_older(&[("v2alpha1", &[])]));
    }
}
