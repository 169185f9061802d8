//! `init` and `generate`.

use std::fs;

use crate::world::World;

const IMPORTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/imports");

#[test]
fn the_starter_files_build_as_they_are() {
    let world = World::new();
    world.run("init new --local --kubernetes v1.34").ok();
    world.sh("cd new; kbundle build -o cluster.kb").ok();
    assert_eq!(
        world.bundle("new/cluster.kb").lock().kubernetes.to_string(),
        "1.34.3"
    );
}

#[test]
fn init_replaces_nothing() {
    let world = World::new();
    let manifest = world.read("kbundle.toml");
    world.run("init").exits(3).says("kbundle.toml exists");
    assert_eq!(world.read("kbundle.toml"), manifest);
    assert!(!world.path("hosts.toml").exists());
}

#[test]
fn an_inventory_converts_alike_however_it_was_saved() {
    let world = World::new();
    for name in [
        "Clusterfile",
        "kubekey.yaml",
        "kubespray/inventory.ini",
        "kubespray/hosts.yaml",
    ] {
        let text = fs::read_to_string(format!("{IMPORTS}/{name}")).unwrap();
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let results = [text.into_bytes(), windows.into_bytes(), utf16].map(|bytes| {
            world.write("old site", bytes);
            let ran = world.sh("rm -rf new; kbundle init new --from 'old site' --json; cat new/* home/.local/state/kbundle/logs/* >&2");
            (ran.ok().never_says("hunter2").json(), world.read("new/hosts.toml"))
        });
        assert!(results[0].0["left"]["secret"].is_array(), "{name}");
        assert!(results.iter().all(|it| *it == results[0]), "{name}");
    }
}

#[test]
fn completions_and_man_pages_know_the_commands() {
    let world = World::new();
    let complete = r#"source ./completions; COMP_WORDS=(kbundle apply --dry); COMP_CWORD=2; _kbundle kbundle --dry apply; echo "${COMPREPLY[@]}""#;
    let ran = world.sh(&format!(
        "kbundle generate completions bash >completions; bash -c '{complete}'"
    ));
    assert_eq!(ran.ok().stdout, "--dry-run\n");
    world
        .sh("kbundle generate man pages; cat pages/kbundle-apply.1")
        .ok()
        .says(r"\-\-dry\-run");
}
