//! Runs the manual's commands for the connected side, as they are printed.

use crate::world::World;

#[path = "../../../../tests/src/first_manual.rs"]
mod first_manual;

/// Blocks that name a server or a scanner. `network`, `registry` and `review` test those on loopback.
const NOT_RUN: [&str; 3] = ["--mirror", "kbundle push", "syft"];

/// What the text around a block takes for granted, by a word of that block.
const GIVEN: [(&str, &str); 4] = [
    (
        "ssh-keygen -t",
        "rm release_key*; alias ssh-keygen=\"ssh-keygen -N ''\"",
    ),
    (
        "parts.sha256",
        "rm edge.kb*; kbundle build --split 1MB -o edge.kb",
    ),
    ("--since", "cp edge.kb edge-1.kb"),
    ("mkdir release", "mkdir previous; cp edge.kb.001 previous"),
];

#[test]
fn the_commands_for_building_work_in_their_order() {
    run_blocks(include_str!("../../../../docs/guides/building.md"));
}

mod sweep {
    #[test]
    fn so_do_those_of_the_first_release() {
        super::run_blocks(&super::first_manual::first_manual("/building.md"));
    }
}

fn run_blocks(page: &str) {
    let world = World::new();
    world
        .sh(r#"ssh-keygen -q -t ed25519 -N '' -f release_key; echo "release@example.com $(cat release_key.pub)" >allowed_signers"#)
        .ok();
    let blocks = page.split("```sh\n").skip(1);
    let blocks = blocks.map(|rest| rest.split("```").next().unwrap());
    for block in blocks.filter(|block| !NOT_RUN.iter().any(|it| block.contains(it))) {
        // It needs real programs, and `trial` runs it with those.
        let block =
            Vec::from_iter(block.lines().filter(|it| !it.starts_with("kbundle test"))).join("\n");
        let given = GIVEN.iter().find(|(word, _)| block.contains(word));
        world
            .sh(&format!("{}\n{block}", given.map_or("", |it| it.1)))
            .ok();
    }
    assert!(world.path("release/edge.kb.sig").exists());
}
