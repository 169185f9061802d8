//! `init` and `generate`.

use std::fs;

use kbundle_manifests::inventory::Inventory;

use crate::world::World;

/// Takes the random part out of the cluster's name.
pub const SAME_NAME: &str = r#"sed -E 's/^(name = "cluster-)[0-9a-f]{6}"/\1XXXXXX"/'"#;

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

/// The cluster's name in a new inventory.
fn name_after(world: &World, flags: &str) -> String {
    world
        .sh(&format!("rm -rf new; kbundle init new {flags}"))
        .ok();
    let inventory = Inventory::read(&world.path("new/hosts.toml")).unwrap();
    inventory.cluster.name.expect(flags).to_string()
}

#[test]
fn each_inventory_gets_a_name_of_its_own() {
    let world = World::new();
    let from = format!("--from {IMPORTS}/Clusterfile");
    for (flags, stem) in [("", "cluster-"), ("--local", "local-"), (&from, "cluster-")] {
        let [one, other] = [(); 2].map(|()| name_after(&world, flags));
        assert!(one != other && one.starts_with(stem), "{one} {other}");
    }
}

#[test]
fn a_converted_inventory_keeps_a_chosen_name_and_no_default() {
    let world = World::new();
    let kubespray = "[kube_control_plane]\ncp1 cluster_name=NAME";
    let kubekey = "apiVersion: kubekey.kubesphere.io/v1alpha2\nkind: Cluster
spec: {hosts: [{name: m1, address: 192.0.2.1}], roleGroups: {master: [m1]}, kubernetes: {clusterName: NAME}}";
    let sealos = "apiVersion: apps.sealos.io/v1beta1\nkind: Cluster
spec: {hosts: [{ips: [192.0.2.1], roles: [master]}]}\n---\nkind: ClusterConfiguration\nclusterName: NAME";
    for source in [kubespray, kubekey, sealos] {
        let name = |given| {
            world.write("old", source.replace("NAME", given));
            name_after(&world, "--from old")
        };
        assert_eq!(name("plant"), "plant");
        for default in ["cluster.local", "kubernetes", "kubekey"] {
            assert!(name(default).starts_with("cluster-"), "{default}");
        }
    }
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
            let hosts = world.sh(&format!("{SAME_NAME} new/hosts.toml"));
            (ran.ok().never_says("hunter2").json(), hosts.ok().stdout.clone())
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
