//! The store is shared, distrusted and pruned.

use std::{
    fs::{self, File},
    process::Stdio,
    time::{Duration, SystemTime},
};

use crate::world::{Ran, World};

fn entries(world: &World, directory: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(world.path("cache/kbundle").join(directory)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn concurrent_builds_fetch_each_blob_once_and_agree() {
    let world = World::new();
    world.run("build -o alone.kb").ok();
    world.empty_store();
    world.server.requests();
    let start = |number| {
        world
            .command(&format!("build -o {number}.kb"))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    for (number, child) in Vec::from_iter((0..4).map(start)).into_iter().enumerate() {
        Ran::from(child.wait_with_output().unwrap()).ok();
        assert_eq!(
            world.digest(&format!("{number}.kb")),
            world.digest("alone.kb")
        );
    }
    let requests = world.server.requests();
    let mut names = Vec::from_iter(
        requests
            .iter()
            .map(|request| request.path.rsplit('/').next()),
    );
    names.sort();
    names.dedup();
    assert_eq!(names.len(), requests.len());
}

#[test]
fn damaged_entries_are_fetched_and_packed_again() {
    let world = World::new();
    world.run("build -o sound.kb").ok();
    for path in entries(&world, "blobs") {
        world.flip(path.to_str().unwrap(), |length| length / 2);
    }
    world.run("build --offline").exits(1);
    world
        .run("build")
        .ok()
        .says("the store's copy of kubelet is damaged; fetching it again");
    assert_eq!(world.digest("edge-1.kb"), world.digest("sound.kb"));

    let pointers = entries(&world, "packs");
    fs::copy(&pointers[0], &pointers[1]).unwrap();
    fs::write(&pointers[2], "sha").unwrap();
    world
        .run("build --offline -v")
        .ok()
        .says("1 of 3 packs are cached");
    assert_eq!(world.digest("edge-1.kb"), world.digest("sound.kb"));
}

#[test]
fn pruning_removes_what_is_old_and_not_kept() {
    let world = World::new();
    world.run("build").ok();
    assert_eq!(world.run("prune --json").ok().json()["removed-bytes"], 0);

    for path in [entries(&world, "blobs"), entries(&world, "packs")].concat() {
        File::open(path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_hours(24 * 31))
            .unwrap();
    }
    world.run("prune --keep kbundle.lock").ok();
    assert_eq!(entries(&world, "blobs").len(), world.lock().blobs().len());
    world.run("build --offline").ok();
    assert_eq!(world.run("prune --json").ok().json()["removed-bytes"], 0);

    let in_use = File::open(world.path("cache/kbundle/lock")).unwrap();
    in_use.lock_shared().unwrap();
    world
        .run("prune --days 0")
        .exits(1)
        .says("another kbundle is using the store");
    in_use.unlock().unwrap();
    // As a `load` leaves it that was interrupted.
    world.write("cache/kbundle/partial/load-1/images.kb", "left");
    world.run("prune --days 0").ok().says("0 B remain");
    assert!(entries(&world, "partial").is_empty());
    assert!(entries(&world, "blobs").is_empty());
}
