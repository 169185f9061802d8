//! The bundle format: fixed bytes, damage, and hostile input.

mod damage;
mod hostile;
mod patches;
mod properties;
mod sample;

use std::process::Command;

use kbundle_bundles::{Bundle, Digest, Level, Platform, Purpose, Recipe};
use sample::{Sample, noise};

/// A change here breaks every lock in the field. It needs a new recipe, not new digests.
#[test]
fn the_recipe_gives_the_pinned_bytes() {
    let mut sample = Sample::small();
    // Repeats with small changes, near and far, so that each parameter matters.
    let words = noise(1, 1 << 12);
    let text = noise(2, 1 << 15)
        .into_iter()
        .flat_map(|at| words[usize::from(at) * 7..][..9].to_vec());
    let text: Vec<_> = text.collect();
    sample.binary(
        "containerd",
        &[&text[..], &noise(3, 1 << 18), &text[1..]].concat(),
    );
    let digests = [Level::Fast, Level::Default, Level::Max]
        .map(|level| Digest::of(sample.bytes(level)).hex());
    assert_eq!(
        digests,
        [
            "cb8bc2b8fd3f53b1f96cb604cf8584aee226e092cc7dbdf7e861bc3cd52ccf20",
            "724f4a78b7bc005b8cdac2ce600ada4eaf4f62797a803988054e8f5197c48610",
            "0d8183c6e4383738fe4df0129e5ceb9d9e1e0102be151ab2b77bb5b048291e53"
        ]
    );
}

/// The same for the second recipe, with a program for each machine.
#[test]
fn the_second_recipe_gives_the_pinned_bytes() {
    let mut sample = Sample::small();
    sample.lock.recipe = "v2-zstd-1.6.0".to_owned();
    let notable = [0, 0, 0, 0, 1, 5, 0x8d, 0x90, 0x94, 0xd6, 0xe8, 0xff];
    for (name, machine) in [("containerd", 62), ("runc", 183)] {
        let mut program = Vec::from_iter(
            noise(machine, 1 << 15)
                .into_iter()
                .map(|it| notable[usize::from(it) % notable.len()]),
        );
        let header = [
            0x0102_464c_457f,
            0,
            u64::from(machine) << 16,
            0,
            64,
            0,
            0,
            2,
        ];
        let code = [1 << 32 | 1, 512, 4096, 0, 8192, 8192, 0];
        let data = [1, 8704, 1 << 20, 0, 20_000, 1 << 25, 0];
        let start = Vec::from_iter(
            [&header[..], &code, &data]
                .concat()
                .into_iter()
                .flat_map(u64::to_le_bytes),
        );
        program[..start.len()].copy_from_slice(&start);
        sample.binary(name, &program);
    }
    let bundles = [Level::Fast, Level::Default, Level::Max].map(|level| sample.bytes(level));
    assert_eq!(
        bundles.each_ref().map(|it| Digest::of(it).hex()),
        [
            "4f8ba65ef843e118bcc0f3c9d87387cbe1d2c023cbfb7582c0cabf0b23846763",
            "21b6a158efdc0dda850c3ae21b8be2e10fca06571faf168ece6c915b636c3988",
            "bc52ca2f310596c953042e787026be9d37d936a637b34a872f4b781c446cb156"
        ]
    );
    sample::verify(sample::save(&bundles[1]).path()).unwrap();
}

#[test]
fn a_bundle_of_the_first_release_opens_and_is_rebuilt() {
    let formats = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/formats");
    for (name, sample) in [
        ("bundle-v1.kb", Sample::small()),
        ("bundle-v1-full.kb", Sample::full()),
        (
            "bundle-v1-arm64.kb",
            Sample::small().moved_to(Platform::Arm64),
        ),
    ] {
        let path = format!("{formats}/{name}");
        let bundle = Bundle::open(path.as_ref()).unwrap();
        bundle.verify(|_| {}).unwrap();
        assert_eq!(*bundle.lock(), sample.lock);
        assert!(std::fs::read(path).unwrap() == sample.bytes(Level::Default));
    }
}

#[test]
fn a_signature_and_a_delta_of_the_first_release_hold() {
    let fixture = |name| {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        root.join("../tests/fixtures/formats").join(name)
    };
    let (base, signer) =
        Bundle::open_signed(&fixture("bundle-v1.kb"), &fixture("allowed_signers")).unwrap();
    assert_eq!(signer, "release@example.com");
    let delta = Bundle::open(&fixture("bundle-v1-delta.kb")).unwrap();
    delta.verify(|_| {}).unwrap();
    assert_eq!(delta.base(), Some(base.id()));
    assert_eq!(delta.carried().len(), 1);
}

#[test]
fn stock_tar_lists_it_without_complaint() {
    let saved = sample::save(&Sample::small().bytes(Level::Default));
    let bundle = Bundle::open(saved.path()).unwrap();
    let listed = Command::new("tar")
        .arg("-tf")
        .arg(saved.path())
        .output()
        .unwrap();
    assert!(
        listed.status.success() && listed.stderr.is_empty(),
        "{listed:?}"
    );
    let names = String::from_utf8(listed.stdout).unwrap();
    let names: Vec<_> = names.lines().collect();
    assert!(names[0].starts_with("index-v1-"));
    assert_eq!(names[1], "contents.json");
    let packs = bundle
        .packs()
        .iter()
        .map(|pack| format!("packs/{}.zst", pack.compressed.digest.hex()));
    assert_eq!(names[2..], Vec::from_iter(packs));

    let contents = Command::new("tar")
        .arg("-xOf")
        .arg(saved.path())
        .arg("contents.json")
        .output();
    assert_eq!(Digest::of(contents.unwrap().stdout), bundle.id());
}

#[test]
fn adding_an_image_leaves_the_other_packs_alone() {
    let mut sample = Sample::small();
    let before = sample.packs(Level::Default);
    sample.image("example.com/aaa", Purpose::Listed, &[], &[b"base", b"new"]);
    let after = sample.packs(Level::Default);
    assert_eq!(after.len(), before.len() + 1);
    assert!(before.iter().all(|pack| after.contains(pack)));
}

#[test]
fn a_shared_blob_is_stored_once_where_all_who_need_it_look() {
    let mut sample = Sample::small();
    sample.image("example.com/a", Purpose::Listed, &["gpu"], &[b"cuda", b"a"]);
    sample.image(
        "example.com/b",
        Purpose::Listed,
        &["render"],
        &[b"cuda", b"b"],
    );
    let plans = Recipe::of(&sample.lock, Level::Fast)
        .unwrap()
        .plan(&sample.lock, &[].into());
    let pack_of = |content: &[u8]| {
        let holding = plans.iter().filter(|plan| {
            plan.segments
                .iter()
                .any(|it| it.blob.digest == Digest::of(content))
        });
        let [plan] = Vec::from_iter(holding).try_into().unwrap();
        plan
    };
    assert_eq!(pack_of(b"base"), pack_of(b"#!kubelet"));
    assert_eq!(pack_of(b"etcd"), pack_of(b"#!kubectl"));
    assert_ne!(pack_of(b"etcd"), pack_of(b"base"));
    assert_eq!(pack_of(b"cuda").segments.len(), 1);
}

#[test]
fn an_unknown_recipe_is_refused() {
    let mut lock = Sample::small().lock;
    lock.recipe = "v9".to_owned();
    assert!(
        Recipe::of(&lock, Level::Default)
            .unwrap_err()
            .contains("use a newer kbundle")
    );
}
