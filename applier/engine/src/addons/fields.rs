//! Picks fields out of objects, to remember what an add-on overwrites and to put it back.

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_addons::Document;
use serde_json::{Map, Value};

use super::pruning::MANAGER;
use crate::cluster::objects::items;

/// Containers are merged by name. Other lists may be replaced whole.
fn is_merged(key: &str) -> bool {
    ["containers", "initContainers"].contains(&key)
}

fn named<'a>(list: &'a Value, item: &Value) -> &'a Value {
    let same = items(list).iter().find(|it| it["name"] == item["name"]);
    same.unwrap_or(&Value::Null)
}

/// The values for which `keeps` holds, given what `other` has in the same place; or null.
fn select(values: &Value, other: &Value, keeps: &impl Fn(&Value, &Value) -> bool) -> Value {
    let Some(fields) = values.as_object() else {
        return match keeps(values, other) {
            true => values.clone(),
            false => Value::Null,
        };
    };
    let field = |(key, inner): (&String, &Value)| {
        let other = if *other == true { other } else { &other[key] };
        let container = |item: &Value| {
            let mut fields = item.as_object()?.clone();
            let name = fields.remove("name")?;
            let mut kept = select(&fields.into(), named(other, item), keeps);
            kept.as_object_mut()?.insert("name".to_owned(), name);
            Some(kept)
        };
        let kept = match inner.as_array().filter(|_| is_merged(key)) {
            Some(list) => Some(Vec::from_iter(list.iter().filter_map(container)))
                .filter(|it| !it.is_empty())
                .into(),
            None => select(inner, other, keeps),
        };
        (!kept.is_null()).then(|| (key.clone(), kept))
    };
    Some(Map::from_iter(fields.iter().filter_map(field)))
        .filter(|it| !it.is_empty())
        .into()
}

pub fn within(values: &Value, shape: &Value) -> Value {
    select(values, shape, &|_, other| !other.is_null())
}

pub fn outside(values: &Value, shape: &Value) -> Value {
    select(values, shape, &|_, other| other.is_null())
}

/// The values of `live` that applying `new` replaces, and that kbundle has not set itself.
pub fn replaced(new: &Value, live: &Value) -> Value {
    let differs = |old: &Value, new: &Value| !new.is_null() && old != new;
    outside(&select(live, &as_stored(new), &differs), &owned(live))
}

/// With a Secret's `stringData` under `data`. The API would move it there, and not note who has set those keys.
pub fn as_stored(object: &Value) -> Value {
    let mut stored = object.clone();
    let is_secret = object["kind"] == "Secret" && object["apiVersion"] == "v1";
    let encoded = |(key, text): (&String, &Value)| {
        Some((key.clone(), BASE64_STANDARD.encode(text.as_str()?).into()))
    };
    let plain = object["stringData"].as_object().filter(|_| is_secret);
    let data = plain.and_then(|it| it.iter().map(encoded).collect::<Option<Map<_, _>>>());
    if let Some((data, fields)) = data.zip(stored.as_object_mut()) {
        let mut data = Value::from(data);
        add(&mut data, object["data"].clone());
        fields.remove("stringData");
        fields.insert("data".to_owned(), data);
    }
    stored
}

/// What kubectl is given.
pub fn text_to_apply(document: &Document) -> String {
    let stored = Vec::from_iter(document.objects.iter().map(as_stored));
    match stored == document.objects {
        true => format!("---\n{}", document.text),
        false => stored
            .iter()
            .map(|object| format!("---\n{object}\n"))
            .collect(),
    }
}

/// The fields that kbundle has applied and that nobody has changed since, each as `true`.
pub fn owned(live: &Value) -> Value {
    let mut entries = items(&live["metadata"]["managedFields"]).iter();
    let own = entries.find(|it| it["manager"] == MANAGER && it["operation"] == "Apply");
    own.map_or(Value::Null, |entry| shape_of(&entry["fieldsV1"]))
}

fn shape_of(set: &Value) -> Value {
    let entries = |set: &Value| set.as_object().cloned().unwrap_or_default();
    let container = |(key, inner): (String, Value)| {
        let key: Value = serde_json::from_str(key.strip_prefix("k:")?).ok()?;
        let mut shape = entries(&shape_of(&inner));
        shape.insert("name".to_owned(), key["name"].clone());
        Some(Value::from(shape))
    };
    let field = |(key, inner): (String, Value)| {
        let key = key.strip_prefix("f:")?;
        let shape = match is_merged(key) {
            true => Value::from_iter(entries(&inner).into_iter().filter_map(container)),
            false => shape_of(&inner),
        };
        Some((key.to_owned(), shape))
    };
    let fields = Map::from_iter(entries(set).into_iter().filter_map(field));
    if fields.is_empty() {
        true.into()
    } else {
        fields.into()
    }
}

/// Adds what `values` lacks.
pub fn add(values: &mut Value, more: Value) {
    let Value::Object(more) = more else {
        return;
    };
    if values.is_null() {
        *values = Map::new().into();
    }
    let Some(fields) = values.as_object_mut() else {
        return;
    };
    for (key, inner) in more {
        match (fields.get_mut(&key), inner) {
            (Some(Value::Array(list)), Value::Array(others)) if is_merged(&key) => {
                for item in others {
                    match list.iter_mut().find(|it| it["name"] == item["name"]) {
                        Some(same) => add(same, item),
                        None => list.push(item),
                    }
                }
            }
            (Some(own), inner) => add(own, inner),
            (None, inner) => _ = fields.insert(key, inner),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn containers(image: &str) -> Value {
        json!([{"name": "dns", "image": image, "args": ["a"]}])
    }

    #[test]
    fn only_the_values_that_are_overwritten_are_remembered() {
        let live = json!({"apiVersion": "v1", "kind": "Secret", "data": {"own": "b2xk", "other": "eA=="}, "spec": {"replicas": 2, "containers": containers("old")}});
        let new = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"own": "new", "added": "x"}, "spec": {"replicas": 3, "paused": true, "containers": containers("new")}});
        assert_eq!(
            replaced(&new, &live),
            json!({"data": {"own": "b2xk"}, "spec": {"replicas": 2, "containers": [{"name": "dns", "image": "old"}]}})
        );
        assert_eq!(replaced(&live, &live), Value::Null);
    }

    #[test]
    fn a_later_release_adds_the_sites_values_and_not_its_own() {
        let set = json!({"f:data": {"f:a": {}}, "f:containers": {"k:{\"name\":\"dns\"}": {".": {}, "f:image": {}}}});
        let entry = json!({"manager": MANAGER, "operation": "Apply", "fieldsV1": set});
        let live = json!({"metadata": {"managedFields": [entry]}, "data": {"a": "one", "b": "site"}, "containers": containers("one")});
        let new = json!({"data": {"a": "two", "b": "two"}, "containers": [{"name": "dns", "image": "two", "args": ["b"]}]});
        let mut noted =
            json!({"data": {"a": "site"}, "containers": [{"name": "dns", "image": "site"}]});
        add(&mut noted, replaced(&new, &live));
        assert_eq!(
            noted,
            json!({"data": {"a": "site", "b": "site"}, "containers": containers("site")})
        );
        assert_eq!(
            within(&noted, &owned(&live)),
            json!({"data": {"a": "site"}, "containers": [{"name": "dns", "image": "site"}]})
        );
    }
}
