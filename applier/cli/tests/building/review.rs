//! What a reviewer sees.

use kbundle_bundles::Digest;

use crate::{
    upstream::{BOTH, Flavour, script},
    world::World,
};

#[test]
fn inspect_lists_artifacts_with_hosts_and_sizes() {
    let world = World::new();
    world.run("build").ok();
    let inspected = world.run("inspect edge-1.kb");
    let id = world.bundle("edge-1.kb").id();
    inspected
        .ok()
        .says(&format!("edge 1: Kubernetes 1.34.3\nID    {id}\n"));
    let row = |start: &str| {
        let line = inspected
            .stdout
            .lines()
            .find(|line| line.trim().starts_with(start))
            .unwrap();
        Vec::from_iter(line.split_whitespace()).join(" ")
    };
    assert_eq!(
        row("runc"),
        format!("runc 1.4.3 all {} B", script("runc amd64").len())
    );
    assert!(
        row("registry.k8s.io/etcd").starts_with("registry.k8s.io/etcd:3.6.5-0 control-plane 5.")
    );
    let json = world.run("inspect edge-1.kb --json").ok().json();
    assert_eq!(
        json["contents"],
        serde_json::to_value(world.lock()).unwrap()
    );
}

#[test]
fn one_artifact_is_extracted_whole_or_not_at_all() {
    let world = World::new();
    world.edit(
        "kbundle.toml",
        "images",
        "platforms = [\"linux/amd64\", \"linux/arm64\"]\nimages",
    );
    world.run("build").ok();
    world
        .run("inspect edge-1.kb --extract runc -o out")
        .exits(2)
        .says("choose with --platform");
    world
        .run("inspect edge-1.kb --extract rnuc -o out")
        .exits(2)
        .says("no such artifact");
    world
        .sh("kbundle inspect edge-1.kb --extract runc --platform linux/arm64 -o out/; out/bin/runc")
        .ok();
    assert_eq!(world.read("out/bin/runc"), script("runc arm64"));
    world
        .run("inspect edge-1.kb --extract web -o out")
        .exits(1)
        .says("not an empty directory");

    let last = world
        .bundle("edge-1.kb")
        .packs()
        .last()
        .unwrap()
        .compressed
        .size as usize;
    world.flip("edge-1.kb", |length| {
        length - 1024 - last.next_multiple_of(512) + 60
    });
    world
        .run("inspect edge-1.kb --extract web -o web")
        .exits(3)
        .says("damaged")
        .says("example.com/web:1");
    assert_eq!(
        world.sh("ls -A").ok().stdout,
        "cache\nedge-1.kb\nhome\nkbundle.lock\nkbundle.toml\nout\n"
    );
}

#[test]
fn diff_takes_bundles_and_locks() {
    let world = World::new();
    world.run("build -o old.kb").ok();
    world
        .sh("kbundle diff old.kb kbundle.lock; cat kbundle.lock | kbundle diff /dev/stdin old.kb")
        .ok()
        .says("No differences\nNo differences");

    let old = world.image("example.com/web:1").top().digest.short();
    let new = world
        .server
        .image("web:2", "web 2", &BOTH, Flavour::Oci)
        .short();
    let added = world
        .server
        .image("library/redis:8", "redis", &BOTH, Flavour::Oci)
        .short();
    let crictl = world.lock().binaries[2].digest.short();
    world.manifest(
        r#"images = ["example.com/web:2", "redis:8"]"#,
        "[runtime]\ncrictl = false",
    );
    world.edit("kbundle.toml", "version = \"1\"", "version = \"2\"");
    world.run("build -o new.kb").ok();
    assert_eq!(
        world.run("diff old.kb new.kb").ok().stdout,
        format!(
            "~ bundle: version 1 -> 2\n\
             - crictl (linux/amd64): version 1.34.0, digest {crictl}\n\
             + docker.io/library/redis (linux/amd64): version 8, digest {added}\n\
             ~ example.com/web (linux/amd64): version 1 -> 2, digest {old} -> {new}\n"
        ),
    );
}

#[test]
fn diff_sees_a_swapped_file_behind_an_unchanged_download() {
    let world = World::new();
    world.sh("kbundle lock; cp kbundle.lock old.lock").ok();
    world.edit(
        "kbundle.lock",
        &world.lock().binaries[1].files[0].digest.hex(),
        &Digest::of("").hex(),
    );
    world
        .run("diff old.lock kbundle.lock")
        .ok()
        .says("~ containerd (linux/amd64): contents");
}

#[test]
fn the_sbom_has_versions_digests_package_urls_and_sources() {
    let world = World::new();
    world.run("build").ok();
    let sbom = world.run("sbom edge-1.kb").ok().json();
    let components = sbom["components"].as_array().unwrap();
    assert_eq!(components.len(), world.lock().artifacts().count());
    let named = |name: &str| components.iter().find(|it| it["name"] == name).unwrap();
    let (runc, web) = (named("runc"), named("example.com/web"));
    assert_eq!(runc["version"], "1.4.3");
    assert_eq!(
        runc["hashes"][0]["content"],
        Digest::of(script("runc amd64")).hex()
    );
    assert_eq!(
        runc["externalReferences"][0]["url"],
        world.lock().binaries[6].source
    );
    let digest = world.image("example.com/web:1").manifest.digest;
    assert_eq!(
        web["purl"],
        format!("pkg:oci/web@{digest}?arch=amd64&repository_url=example.com%2Fweb&tag=1")
    );
}
