//! `--json`, which pipelines are written against. A key may be added, and none may go.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::world::World;

/// Each key's path, with the type of its value.
fn shape(path: &str, value: &Value, into: &mut BTreeSet<String>) {
    let kind = match value {
        // A lock has fixtures of its own.
        Value::Object(_) if path == ".contents" => "lock",
        Value::Object(fields) => {
            let fields = fields.iter();
            return fields.for_each(|(key, value)| shape(&format!("{path}.{key}"), value, into));
        }
        Value::Array(items) if items.is_empty() => "list",
        Value::Array(items) => {
            let path = format!("{path}[]");
            return items.iter().for_each(|item| shape(&path, item, into));
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "text",
    };
    into.insert(format!("  {path}: {kind}\n"));
}

#[test]
fn results_keep_their_keys_and_the_manual_names_them() {
    let world = World::new();
    world.sh("ssh-keygen -q -t ed25519 -N '' -f key").ok();
    let mut shapes = String::new();
    let mut record = |command: &str| {
        let result = world.run(&format!("{command} --json")).json();
        let start = format!("| `{}` |", result["kind"].as_str().unwrap());
        let mut rows = include_str!("../../../../docs/building.md").lines();
        let row = rows.rfind(|row| row.starts_with(&start)).expect(&start);
        for key in result.as_object().unwrap().keys() {
            let is_common = ["schema", "kind"].contains(&&**key);
            assert!(
                is_common || row.contains(&format!("`{key}`")),
                "{key}: {row}"
            );
        }
        let mut keys = BTreeSet::new();
        shape("", &result, &mut keys);
        shapes += &format!("{}\n{}", result["kind"], String::from_iter(keys));
    };
    [
        "build",
        "inspect edge-1.kb",
        "inspect edge-1.kb --extract runc -o runc",
        "verify edge-1.kb",
        "sign edge-1.kb --key key",
        "verify absent.kb",
    ]
    .into_iter()
    .for_each(&mut record);
    world.edit("kbundle.toml", "version = \"1\"", "version = \"2\"");
    ["lock", "diff edge-1.kb kbundle.lock", "prune"]
        .into_iter()
        .for_each(&mut record);
    insta::assert_snapshot!(shapes);
}

#[test]
fn an_input_that_does_not_exist_is_misuse() {
    let world = World::new();
    world.run("build").ok();
    for command in [
        "verify absent.kb",
        "diff absent.lock edge-1.kb",
        "sign edge-1.kb --key key --signers absent",
    ] {
        world.run(command).exits(2).says("absent");
    }
}
