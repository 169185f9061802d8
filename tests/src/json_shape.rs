//! The keys of `--json` output, which pipelines are written against. A key may be added, and none may go.

use std::collections::BTreeSet;

use serde_json::Value;

/// The kind of these objects, then each key's path with the type of its value.
pub fn json_shape(objects: &[Value]) -> String {
    let mut keys = BTreeSet::new();
    objects.iter().for_each(|it| gather("", it, &mut keys));
    format!("{}\n{}", objects[0]["kind"], String::from_iter(keys))
}

fn gather(path: &str, value: &Value, into: &mut BTreeSet<String>) {
    let kind = match value {
        // A lock has fixtures of its own.
        Value::Object(_) if path == ".contents" => "lock",
        Value::Object(fields) => {
            let fields = fields.iter();
            return fields.for_each(|(key, value)| gather(&format!("{path}.{key}"), value, into));
        }
        Value::Array(items) if items.is_empty() => "list",
        Value::Array(items) => {
            let path = format!("{path}[]");
            return items.iter().for_each(|item| gather(&path, item, into));
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "text",
    };
    into.insert(format!("  {path}: {kind}\n"));
}
