//! Merges people's settings into generated ones.

use serde_json::Value;

/// Tables merge, lists gain the items that they lack, and anything else is replaced.
pub fn merge(base: &mut Value, extra: Value) {
    match (base, extra) {
        (Value::Object(base), Value::Object(extra)) => {
            for (key, value) in extra {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(extra)) => {
            let new: Vec<_> = extra
                .into_iter()
                .filter(|item| !base.contains(item))
                .collect();
            base.extend(new);
        }
        (base, extra) => *base = extra,
    }
}

pub fn merged<'a>(
    base: impl serde::Serialize,
    tables: impl IntoIterator<Item = &'a toml::Table>,
) -> Value {
    let mut base = serde_json::json!(base);
    for table in tables {
        merge(&mut base, serde_json::json!(table));
    }
    base
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tables_merge_lists_grow_and_values_give_way() {
        let extra: toml::Table = "a = { b = 2, list = [2, 3] }\nnew = true".parse().unwrap();
        let base = json!({"a": {"b": 1, "c": 1, "list": [1, 2]}});
        assert_eq!(
            merged(base, [&extra]),
            json!({"a": {"b": 2, "c": 1, "list": [1, 2, 3]}, "new": true})
        );
    }
}
