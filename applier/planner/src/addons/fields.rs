//! Picks fields out of objects, to remember what an add-on overwrites and to put it back.

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_addons::Document;
use serde_json::{Map, Value, json};

use super::managers;
use crate::kube::objects::items;

/// In a field set, this and the item's key fields as JSON name an item of a list that is merged.
const ITEM: &str = "k:";

/// Wraps, in a list, a map that the API replaces as a whole, such as a selector.
const ATOMIC: &str = "kbundle/atomic";

fn key_fields(name: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(name.strip_prefix(ITEM)?).ok()
}

/// The object with each merged list as a map, under the names that `live`'s field sets give its items.
/// Items that `live` lacks are left out. The other functions here take and give this form.
pub fn keyed(object: &Value, live: &Value) -> Value {
    let mut set = Value::Null;
    for entry in managers::entries(live) {
        add(&mut set, entry["fieldsV1"].clone());
    }
    with_keys(&as_stored(object), &set)
}

fn with_keys(value: &Value, set: &Value) -> Value {
    let entries = || set.as_object().into_iter().flatten();
    match value {
        Value::Object(fields) => Value::from_iter(fields.iter().map(|(key, inner)| {
            let set = &set[format!("f:{key}")];
            let is_atomic = *set == json!({}) && inner.as_object().is_some_and(|it| !it.is_empty());
            let inner = if is_atomic {
                json!([{ATOMIC: inner}])
            } else {
                with_keys(inner, set)
            };
            (key.clone(), inner)
        })),
        Value::Array(_) if entries().any(|(name, _)| name != ".") => {
            let item = |(name, inner): (&String, &Value)| {
                let key = key_fields(name)?;
                // A key such as a port's protocol may be left to its default.
                let is_it = |item: &&Value| {
                    key.iter()
                        .all(|(field, own)| item.get(field).is_none_or(|it| it == own))
                };
                Some((
                    name.clone(),
                    with_keys(items(value).iter().find(is_it)?, inner),
                ))
            };
            Value::from_iter(entries().filter_map(item))
        }
        _ => value.clone(),
    }
}

/// Back in the API's form.
pub fn unkeyed(value: &Value) -> Value {
    let Some(fields) = value.as_object() else {
        return value[0].get(ATOMIC).unwrap_or(value).clone();
    };
    let item = |(name, inner): (&String, &Value)| {
        let mut item = Value::from(key_fields(name)?);
        add(&mut item, unkeyed(inner));
        Some(item)
    };
    match Vec::from_iter(fields.iter().filter_map(item)) {
        list if list.is_empty() => Value::from_iter(
            fields
                .iter()
                .map(|(key, inner)| (key.clone(), unkeyed(inner))),
        ),
        list => list.into(),
    }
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
        let kept = select(
            inner,
            if *other == true { other } else { &other[key] },
            keeps,
        );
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

/// The values of `live` that applying `new` replaces, and that the manager has not set itself.
pub fn replaced(new: &Value, live: &Value, manager: &str) -> Value {
    let differs = |old: &Value, new: &Value| !new.is_null() && old != new;
    outside(
        &select(&keyed(live, live), &keyed(new, live), &differs),
        &owned(live, manager),
    )
}

/// The object as the API stores it.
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

/// The fields that the manager has applied and that nobody has changed since, each as `true`.
pub fn owned(live: &Value, manager: &str) -> Value {
    let mut entries = managers::entries(live).iter();
    let own = entries.find(|it| it["manager"] == manager && it["operation"] == "Apply");
    own.map_or(Value::Null, |entry| shape_of(&entry["fieldsV1"]))
}

fn shape_of(set: &Value) -> Value {
    let field = |(key, inner): (&String, &Value)| {
        let key = key
            .strip_prefix("f:")
            .or(key.starts_with(ITEM).then_some(key))?;
        Some((key.to_owned(), shape_of(inner)))
    };
    let fields = Map::from_iter(set.as_object().into_iter().flatten().filter_map(field));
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
        match fields.get_mut(&key) {
            Some(own) => add(own, inner),
            None => _ = fields.insert(key, inner),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: &str = "kbundle/own";

    fn live(mut object: Value, manager: &str, set: Value) -> Value {
        object["metadata"]["managedFields"] =
            json!([{"manager": manager, "operation": "Apply", "fieldsV1": set}]);
        object
    }

    fn containers(image: &str) -> Value {
        json!([{"name": "dns", "image": image, "args": ["a"]}])
    }

    fn set_of_an_image() -> Value {
        json!({r#"k:{"name":"dns"}"#: {".": {}, "f:image": {}}})
    }

    #[test]
    fn only_the_values_that_are_overwritten_are_remembered() {
        let old = json!({"apiVersion": "v1", "kind": "Secret", "data": {"own": "b2xk", "other": "eA=="}, "spec": {"replicas": 2, "containers": containers("old")}});
        let old = live(
            old,
            "site",
            json!({"f:spec": {"f:containers": set_of_an_image()}}),
        );
        let new = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"own": "new", "added": "x"}, "spec": {"replicas": 3, "paused": true, "containers": containers("new")}});
        assert_eq!(
            unkeyed(&replaced(&new, &old, OWN)),
            json!({"data": {"own": "b2xk"}, "spec": {"replicas": 2, "containers": [{"name": "dns", "image": "old"}]}})
        );
        assert_eq!(replaced(&old, &old, OWN), Value::Null);
    }

    #[test]
    fn items_of_a_merged_list_are_remembered_one_by_one() {
        let port = |port: u16, name: &str| json!({"port": port, "protocol": "TCP", "name": name});
        let set = json!({"f:ports": {r#"k:{"port":1,"protocol":"TCP"}"#: {}, r#"k:{"port":2,"protocol":"TCP"}"#: {}}});
        let old = live(json!({"ports": [port(1, "a"), port(2, "b")]}), "site", set);
        let new = json!({"ports": [{"port": 3, "name": "added"}, {"port": 2, "name": "changed"}]});
        assert_eq!(
            unkeyed(&replaced(&new, &old, OWN)),
            json!({"ports": [port(2, "b")]})
        );
    }

    #[test]
    fn a_map_that_is_replaced_whole_is_remembered_whole() {
        let old = live(
            json!({"selector": {"disk": "ssd"}}),
            "site",
            json!({"f:selector": {}}),
        );
        let noted = replaced(&json!({"selector": {"role": "infra"}}), &old, OWN);
        assert_eq!(unkeyed(&noted), json!({"selector": {"disk": "ssd"}}));
    }

    #[test]
    fn a_later_release_adds_the_sites_values_and_not_its_own() {
        let set = json!({"f:data": {"f:a": {}}, "f:containers": set_of_an_image()});
        let old = live(
            json!({"data": {"a": "one", "b": "site"}, "containers": containers("one")}),
            OWN,
            set,
        );
        let new = json!({"data": {"a": "two", "b": "two"}, "containers": [{"name": "dns", "image": "two", "args": ["b"]}]});
        let first =
            json!({"data": {"a": "site"}, "containers": [{"name": "dns", "image": "site"}]});
        let mut noted = keyed(&first, &old);
        add(&mut noted, replaced(&new, &old, OWN));
        assert_eq!(
            unkeyed(&noted),
            json!({"data": {"a": "site", "b": "site"}, "containers": containers("site")})
        );
        assert_eq!(unkeyed(&within(&noted, &owned(&old, OWN))), first);
    }
}
