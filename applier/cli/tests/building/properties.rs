//! Seeded properties of the lock.

use kbundle_builder::review::diff;
use kbundle_manifests::{Source, lock_text, parse_lock};
use proptest::{
    prelude::*,
    sample::{Index, subsequence},
    test_runner::{RngSeed, TestRunner},
};

use crate::{
    upstream::{BOTH, Flavour},
    world::World,
};

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        ..ProptestConfig::default()
    })
}

#[test]
fn a_lock_depends_on_neither_the_manifests_order_nor_its_history() {
    let world = World::new();
    for name in ["a:1", "a:2", "a/b:1", "a-b:1"] {
        world.server.image(name, name, &BOTH, Flavour::Oci);
    }
    let entries = &[
        r#""example.com/a:1""#,
        r#"{ name = "example.com/a:2", only = ["b", "a"] }"#,
        r#"{ name = "example.com/a/b:1", original-layers = true }"#,
        r#""example.com/a-b:1""#,
        r#""registry.k8s.io/etcd:3.6.5-0""#,
    ][..];
    let manifests = (
        subsequence(entries, 0..=5).prop_shuffle(),
        subsequence(&["linux/amd64", "linux/arm64"][..], 1..=2),
    );
    let result = runner(12).run(&manifests, |(mut images, mut platforms)| {
        let write = |images: &[&str], platforms: &[&str]| {
            world.manifest(
                &format!(
                    "platforms = {platforms:?}\nimages = [{}]",
                    images.join(", ")
                ),
                "",
            );
        };
        write(&images, &platforms);
        world
            .sh("kbundle lock; kbundle lock --check; mv kbundle.lock evolved.lock")
            .ok();
        images.reverse();
        platforms.reverse();
        write(&images, &platforms);
        world.run("lock").ok();
        prop_assert_eq!(world.digest("kbundle.lock"), world.digest("evolved.lock"));
        Ok(())
    });
    result.unwrap();
}

#[test]
fn an_edited_lock_is_refused_or_survives_writing_and_shows_in_a_diff() {
    let world = World::new();
    world.run("lock").ok();
    let (text, original) = (world.read("kbundle.lock"), world.lock());
    let parse =
        |bytes: &[u8]| Source::from_bytes("a.lock".as_ref(), bytes).and_then(|it| parse_lock(&it));
    let result = runner(400).run(&(any::<Index>(), "[0-9a-f]|.?"), |(at, replacement)| {
        let at = at.index(text.len());
        match parse(&[&text[..at], replacement.as_bytes(), &text[at + 1..]].concat()) {
            Ok(lock) => {
                prop_assert_eq!(&parse(lock_text(&lock).unwrap().as_bytes()).unwrap(), &lock);
                prop_assert_eq!(diff(&original, &lock).is_empty(), lock == original);
            }
            Err(error) => prop_assert!(
                !error
                    .to_string()
                    .contains(|c: char| c.is_control() && c != '\n')
            ),
        }
        Ok(())
    });
    result.unwrap();
}
