//! The same lock gives the same bytes.

use std::{fs, io::Read};

use kbundle_bundles::{Blob, limits};

use crate::{
    upstream::{Flavour, noise, tar},
    world::World,
};

#[test]
fn no_circumstance_reaches_the_lock_or_the_bundle() {
    let first = World::new();
    first.run("build -o a.kb").ok();

    let second = World::with(first.server.twin());
    let manifest = String::from_utf8(first.read("kbundle.toml")).unwrap();
    let windows = format!("\u{feff}{}", manifest.replace('\n', "\r\n"));
    second.write(
        "some where/kbundle.toml",
        Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)),
    );
    let build = "umask 077; export TZ=Pacific/Kiritimati LC_ALL=C.UTF-8 USER=other SOURCE_DATE_EPOCH=1; \
                 kbundle build -f 'some where/kbundle.toml' -o b.kb";
    second
        .sh(&format!("export RAYON_NUM_THREADS=1; {build}"))
        .ok();
    assert_eq!(
        second.digest("some where/kbundle.lock"),
        first.digest("kbundle.lock")
    );
    assert_eq!(second.digest("b.kb"), first.digest("a.kb"));

    second
        .sh(&format!("{build} -v"))
        .ok()
        .says("3 of 3 packs are cached");
    assert_eq!(second.digest("b.kb"), first.digest("a.kb"));
    fs::remove_dir_all(second.path("cache/kbundle/packs")).unwrap();
    second
        .sh(&format!("export RAYON_NUM_THREADS=7; {build} -v"))
        .ok()
        .says("0 of 3 packs");
    assert_eq!(second.digest("b.kb"), first.digest("a.kb"));
}

#[test]
fn levels_differ_in_bytes_but_not_in_id() {
    let world = World::new();
    let built = ["fast", "default", "max"].map(|level| {
        world
            .run(&format!("build --json --level {level}"))
            .ok()
            .json()
    });
    assert!(
        built
            .iter()
            .all(|it| it["id"] == built[0]["id"] && it["schema"] == 1 && it["kind"] == "built")
    );
    assert!(built[0]["sha256"] != built[1]["sha256"] && built[1]["sha256"] != built[2]["sha256"]);
    assert_eq!(built[2]["sha256"], world.digest("edge-1.kb").hex());
}

#[test]
fn a_bundle_alone_rebuilds_itself_with_upstream_gone() {
    let world = World::new();
    world.run("build -o old.kb").ok();
    let lock = world.digest("kbundle.lock");
    world.empty_store();
    world.server.requests();

    world
        .run("build --offline")
        .exits(1)
        .says("--offline forbids");
    world.run("build --locked --offline --from old.kb").ok();
    assert_eq!(world.digest("edge-1.kb"), world.digest("old.kb"));

    world.empty_store();
    world
        .sh("rm kbundle.lock edge-1.kb; kbundle build --from old.kb")
        .ok();
    assert_eq!(
        (world.digest("edge-1.kb"), world.digest("kbundle.lock")),
        (world.digest("old.kb"), lock)
    );
    assert!(world.server.requests().is_empty());

    world
        .run("build --from old.kb --level fast")
        .ok()
        .says("old.kb was built with --level default");
    world
        .run("build --from old.kb -o ./old.kb")
        .exits(2)
        .says("is an input");
}

#[test]
fn adding_an_image_packs_only_that_image() {
    let world = World::new();
    world.run("build").ok();
    let extra = tar(&[("data", &noise("extra", 5000))]);
    world
        .server
        .image_of("extra:1", &["amd64"], Flavour::PlainAlone, |_| {
            vec![(Blob::of(&extra).digest, extra.clone())]
        });
    world.edit(
        "kbundle.toml",
        "images = [",
        "images = [\"example.com/extra:1\", ",
    );
    world.run("build -v").ok().says("3 of 4 packs are cached");
}

/// The layer is over twice the memory allowed, and spans three packs, two of them of equal data.
#[test]
fn memory_does_not_grow_with_a_layer() {
    let world = World::new();
    let zeros = || std::io::repeat(0).take(2 * limits::PACK + 1);
    let (plain, served) = (
        Blob::of_reader(zeros()).unwrap(),
        zstd::encode_all(zeros(), 1).unwrap(),
    );
    world
        .server
        .image_of("web:1", &["amd64"], Flavour::ZstdAlone, |_| {
            vec![(plain.digest, served.clone())]
        });
    world.sh("ulimit -d 450000; export RAYON_NUM_THREADS=2; kbundle build --level fast; kbundle verify edge-1.kb").ok();
    let bundle = world.bundle("edge-1.kb");
    assert_eq!(
        bundle
            .packs()
            .iter()
            .filter(|pack| pack.segments[0].blob == plain)
            .count(),
        3
    );
}
