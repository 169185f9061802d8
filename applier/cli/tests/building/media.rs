//! Bundles on their way across the gap, and the command's manners.

use std::process::Stdio;

use crate::world::{Ran, World};

#[test]
fn parts_are_read_in_place_and_cat_restores_the_whole() {
    let world = World::new();
    world
        .sh("kbundle build -o whole.kb; kbundle build -o a.kb --split 5kB")
        .ok();
    world
        .run("build -o a.kb --split 10kB")
        .ok()
        .says("Wrote a.kb.001 to a.kb.00");
    assert_eq!(world.read("a.kb.002").len(), 10_000);
    world
        .sh("cat a.kb.[0-9][0-9][0-9] | cmp - whole.kb; sha256sum --check a.kb.parts.sha256")
        .ok();
    for command in [
        "verify a.kb.001",
        "verify a.kb",
        "inspect a.kb.001",
        "sbom a.kb.001",
        "diff a.kb.001 whole.kb",
        "build --from a.kb.001",
    ] {
        world.run(command).ok();
    }
    world
        .sh("rm a.kb.003; kbundle verify a.kb.001")
        .exits(3)
        .says("a.kb.003: this part is missing");
    world
        .sh("truncate -s -2000 whole.kb; kbundle inspect whole.kb")
        .exits(3)
        .says("whole.kb: truncated");
    world.run("build --split 4").exits(2).says("give a unit");
}

#[test]
fn a_failed_build_leaves_the_earlier_bundle() {
    let world = World::new();
    world.run("build").ok();
    let before = world.digest("edge-1.kb");
    world
        .sh("trap '' XFSZ; ulimit -f 20; kbundle build")
        .exits(1)
        .says("can't write edge-1.kb");
    assert_eq!(world.digest("edge-1.kb"), before);
    assert_eq!(
        world.sh("ls -A").ok().stdout,
        "cache\nedge-1.kb\nhome\nkbundle.lock\nkbundle.toml\n"
    );

    world.empty_store();
    world.server.requests();
    world
        .run("build -o absent/a.kb")
        .exits(1)
        .says("can't write absent/a.kb");
    world
        .sh("mkfifo pipe; kbundle build -o pipe")
        .exits(1)
        .says("not a regular file");
    world.run("verify pipe").exits(3).says("not a regular file");
    assert!(world.server.requests().is_empty());
}

#[test]
fn output_suits_a_pipeline() {
    let world = World::new();
    world.run("build").ok().never_says("\x1b").never_says("\r");
    assert_eq!(world.run("build -q").ok().stderr, "");
    let error = world
        .run("verify kbundle.toml --json")
        .exits(3)
        .says("not a bundle")
        .json();
    assert_eq!(
        (&error["kind"], &error["status"]),
        (&"error".into(), &3.into())
    );

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = world
        .command("sbom edge-1.kb")
        .stdout(writer)
        .stderr(Stdio::piped())
        .output();
    assert_eq!(Ran::from(closed.unwrap()).ok().stderr, "");
}

#[test]
fn an_output_takes_no_other_files_place() {
    let world = World::new();
    let inventory = "host = [{ address = '127.0.0.1:1', role = 'master' }]";
    world
        .sh(&format!(
            "mkdir site; mkfifo pipe; echo \"{inventory}\" >site/hosts.toml"
        ))
        .ok();
    let before = world.digest("kbundle.toml");
    for command in ["backup", "support"] {
        let to = |path| world.run(&format!("{command} --hosts site/hosts.toml -o {path}"));
        to("kbundle.toml").exits(3).says("would be lost");
        to("pipe").exits(2).says("not a regular file");
    }
    world
        .run("support --hosts site/hosts.toml -o site")
        .exits(2)
        .says("not a regular file");
    assert_eq!(world.digest("kbundle.toml"), before);
}
