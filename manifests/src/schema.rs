//! JSON Schemas of the two files, for editors.

pub const MANIFEST: &str = include_str!("../schemas/kbundle.schema.json");
pub const INVENTORY: &str = include_str!("../schemas/hosts.schema.json");

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, path::Path};

    use serde_json::{Value, json};

    use crate::{Error, Manifest, Source, inventory::Inventory};

    const STRANGER: &str = "zzzzzzzzzzzz";

    /// For each table below `schema`: its keys, and a value that puts an unknown key in it.
    fn probes(root: &Value, schema: &Value) -> Vec<(BTreeSet<String>, Value)> {
        if let Some(pointer) = schema["$ref"].as_str() {
            return probes(root, root.pointer(&pointer[1..]).unwrap());
        }
        let mut found = Vec::new();
        let mut descend = |inner: &Value, wrap: &dyn Fn(Value) -> Value| {
            if inner.is_object() {
                found.extend(
                    probes(root, inner)
                        .into_iter()
                        .map(|(keys, value)| (keys, wrap(value))),
                );
            }
        };
        descend(&schema["items"], &|value| json!([value]));
        descend(
            &schema["additionalProperties"],
            &|value| json!({ "debian:12": value }),
        );
        for choice in schema["anyOf"].as_array().into_iter().flatten() {
            descend(choice, &|value| value);
        }
        if let Some(properties) = schema["properties"].as_object() {
            for (key, inner) in properties {
                descend(inner, &|value| json!({ key: value }));
            }
            found.push((properties.keys().cloned().collect(), json!({ STRANGER: 1 })));
        }
        found
    }

    /// The reader answers an unknown key with all that it knows there.
    fn assert_same_keys<T: std::fmt::Debug>(
        schema: &str,
        valid: &str,
        read: impl Fn(Source) -> Result<T, Error>,
    ) {
        let root: Value = serde_json::from_str(schema).unwrap();
        let probes = probes(&root, &root);
        assert!(probes.len() > 15);
        for (keys, probe) in probes {
            let mut file: toml::Table = valid.parse().unwrap();
            file.extend(toml::Table::try_from(&probe).unwrap());
            let source = Source::from_bytes(Path::new("a"), file.to_string().as_bytes()).unwrap();
            let error = read(source).unwrap_err().to_string();
            let known = error.lines().next().unwrap().split('`').skip(3).step_by(2);
            assert_eq!(keys, known.map(str::to_owned).collect(), "{probe}\n{error}");
        }
    }

    #[test]
    fn the_schemas_have_the_keys_that_the_readers_have() {
        assert_same_keys(
            super::MANIFEST,
            "name = 'a'\nversion = '1'\nkubernetes.version = '1.34'",
            Manifest::parse,
        );
        assert_same_keys(super::INVENTORY, "", |source| Inventory::parse(&source));
    }

    #[test]
    fn the_schema_offers_the_checks_that_can_be_waived() {
        let root: Value = serde_json::from_str(super::INVENTORY).unwrap();
        assert_eq!(
            root["definitions"]["host"]["properties"]["skip-checks"]["items"]["enum"],
            json!(crate::Check::waivable_names())
        );
    }
}
