//! JSON Schemas of the two files, for editors. They are derived from the types that read those files.

pub(crate) mod shapes;

use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value, json};

pub fn manifest() -> String {
    of::<crate::manifest::raw::Raw>()
}

pub fn inventory() -> String {
    of::<crate::inventory::File>()
}

fn of<T: JsonSchema>() -> String {
    let settings = SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
    let generator = settings
        .with_transform(RecursiveTransform(without_null))
        .into_generator();
    format!("{:#}\n", generator.into_root_schema_for::<T>().as_value())
}

/// TOML has no null: a key without a value is left out.
fn without_null(schema: &mut Schema) {
    schema.remove("default");
    for (key, null) in [
        ("type", json!("null")),
        ("enum", Value::Null),
        ("anyOf", json!({"type": "null"})),
    ] {
        if let Some(Value::Array(choices)) = schema.get_mut(key) {
            choices.retain(|choice| *choice != null);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, path::Path};

    use serde_json::{Value, json};

    use crate::{Error, Manifest, Source, inventory::Inventory};

    const STRANGER: &str = "zzzzzzzzzzzz";

    /// For each table below `schema`: its keys, and a value that puts an unknown key in it.
    fn probes(schema: &Value) -> Vec<(BTreeSet<String>, Value)> {
        let mut found = Vec::new();
        let mut descend = |inner: &Value, wrap: &dyn Fn(Value) -> Value| {
            if inner.is_object() {
                found.extend(
                    probes(inner)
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
        let probes = probes(&root);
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
            &super::manifest(),
            "name = 'a'\nversion = '1'\nkubernetes.version = '1.34'",
            Manifest::parse,
        );
        assert_same_keys(&super::inventory(), "", |source| Inventory::parse(&source));
    }

    #[test]
    fn the_files_in_the_tree_are_what_kbundle_generate_schema_prints() {
        assert!(super::manifest() == include_str!("../../schemas/kbundle.schema.json"));
        assert!(super::inventory() == include_str!("../../schemas/hosts.schema.json"));
    }
}
