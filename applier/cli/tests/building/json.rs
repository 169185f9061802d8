//! `--json` and exit statuses, which pipelines are written against.

use crate::world::World;

#[path = "../../../../tests/src/json_shape.rs"]
mod json_shape;

#[test]
fn results_keep_their_keys_and_the_manual_names_them() {
    let world = World::new();
    world.sh("ssh-keygen -q -t ed25519 -N '' -f key").ok();
    let mut shapes = String::new();
    let mut record = |command: &str| {
        let result = world.run(&format!("{command} --json")).json();
        let start = format!("| `{}` |", result["kind"].as_str().unwrap());
        let mut rows = include_str!("../../../../docs/guides/building.md").lines();
        let row = rows.rfind(|row| row.starts_with(&start)).expect(&start);
        for key in result.as_object().unwrap().keys() {
            let is_common = ["schema", "kind"].contains(&&**key);
            assert!(
                is_common || row.contains(&format!("`{key}`")),
                "{key}: {row}"
            );
        }
        shapes += &json_shape::json_shape(&[result]);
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
