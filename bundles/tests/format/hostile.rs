//! Bundles whose every digest holds, but which lie.

use std::io::Write;

use kbundle_bundles::{Blob, Digest, Index, Level, Pack, Reference, Segment, limits, oci};
use serde_json::json;

use crate::sample::{Sample, refusal, save, verify};

/// A second writer, from the format's description and without any of its checks.
#[derive(Clone)]
struct Forgery {
    version: u32,
    base: Option<Digest>,
    contents: String,
    packs: Vec<(Pack, Vec<u8>)>,
}

impl Forgery {
    fn of(sample: &Sample) -> Self {
        let contents = serde_json::to_string(&sample.lock).unwrap();
        Self {
            version: 1,
            base: None,
            contents,
            packs: sample.packs(Level::Default),
        }
    }

    fn small() -> Self {
        Self::of(&Sample::small())
    }

    fn replace_pack(&mut self, at: usize, bytes: Vec<u8>) {
        self.packs[at].0.compressed = Blob::of(&bytes);
        self.packs[at].1 = bytes;
    }

    fn bytes(&self) -> Vec<u8> {
        let packs = self.packs.iter().map(|(pack, _)| pack.clone()).collect();
        let index = Index {
            contents: Blob::of(&self.contents),
            level: Level::Default,
            base: self.base,
            packs,
        };
        let index = serde_json::to_vec(&index).unwrap();
        let mut bytes = entry(
            &format!("index-v{}-{}.json", self.version, Digest::of(&index).hex()),
            &index,
        );
        bytes.extend(entry("contents.json", self.contents.as_bytes()));
        for (pack, data) in &self.packs {
            bytes.extend(entry(
                &format!("packs/{}.zst", pack.compressed.digest.hex()),
                data,
            ));
        }
        [bytes, vec![0; 1024]].concat()
    }

    #[track_caller]
    fn is_refused(&self, expected: &str) {
        let message = refusal(&self.bytes());
        assert!(
            message.contains(expected) && !message.contains('\x1b'),
            "{message}"
        );
    }
}

fn header(name: &str, size: u64, kind: u8) -> Vec<u8> {
    let fields = [
        (name, 100),
        ("0000644", 8),
        ("0000000", 8),
        ("0000000", 8),
        (&format!("{size:011o}"), 12),
        ("00000000000", 12),
        ("        ", 8),
        (&char::from(kind).to_string(), 101),
        ("ustar", 6),
        ("00", 2),
    ];
    let mut block = fields
        .map(|(text, width)| format!("{text:\0<width$}"))
        .concat()
        .into_bytes();
    block.resize(512, 0);
    let sum: u32 = block.iter().map(|&byte| u32::from(byte)).sum();
    block[148..156].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
    block
}

fn entry(name: &str, data: &[u8]) -> Vec<u8> {
    let mut bytes = [&header(name, data.len() as u64, b'0'), data].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

#[test]
fn an_honest_forgery_is_the_real_thing() {
    assert!(Forgery::small().bytes() == Sample::small().bytes(Level::Default));
    verify(save(&Forgery::small().bytes()).path()).unwrap();
}

#[test]
fn strange_names_and_paths_are_refused() {
    for (honest, hostile, expected) in [
        ("bin/kubelet", "bin/../../etc/passwd", "is not `bin/NAME`"),
        ("bin/kubelet", "/bin/kubelet", "is not `bin/NAME`"),
        (
            "bin/kubelet",
            "bin/kubectl",
            "installs a second bin/kubectl",
        ),
        (
            "example.com/web",
            "example.com/../web",
            "is not a repository",
        ),
        ("example.com/web", "--help", "is not a repository"),
        (
            "example.com/web",
            "registry.k8s.io/pause",
            "is listed twice",
        ),
        (r#""tag":"1""#, r#""tag":"1 2""#, "is not a tag"),
        (r#""sample""#, r#""\u001b[2J""#, "is not a name"),
        (
            r#""name":"sample""#,
            r#""name":"sample","name":"other""#,
            "duplicate field",
        ),
        ("control-plane", "a/b", "is not a name"),
        ("https://example.com/kubelet", r"a\nb", "is not one line"),
    ] {
        let mut forgery = Forgery::small();
        forgery.contents = forgery.contents.replacen(honest, hostile, 1);
        forgery.is_refused(expected);
    }
}

#[test]
fn later_formats_ask_for_a_newer_kbundle() {
    Forgery {
        version: 2,
        ..Forgery::small()
    }
    .is_refused("bundle format 2; use a newer kbundle");
    for later in [r#""format":2"#, r#""format":1,"addon\u001b":[]"#] {
        let mut forgery = Forgery::small();
        forgery.contents = forgery.contents.replace(r#""format":1"#, later);
        forgery.is_refused("use a newer kbundle");
    }
}

#[test]
fn links_and_further_entries_are_refused() {
    let honest = Forgery::small().bytes();
    let (entries, trailer) = honest.split_at(honest.len() - 1024);
    for extra in [
        entry("contents.json", b"{}"),
        entry("../x", b""),
        header("link", 0, b'2'),
    ] {
        assert!(refusal(&[entries, &extra, trailer].concat()).contains("more than its index says"));
    }
    let at = honest
        .windows(14)
        .position(|it| it == b"contents.json\0")
        .unwrap();
    let link = header(
        "contents.json",
        Forgery::small().contents.len() as u64,
        b'2',
    );
    let linked = [&honest[..at], &link, &honest[at + 512..]].concat();
    assert!(refusal(&linked).contains("the header of the list of contents"));
}

#[test]
fn an_index_that_does_not_add_up_is_refused() {
    type Lie = fn(&mut Vec<(Pack, Vec<u8>)>);
    let lies: [(Lie, &str); 8] = [
        (|packs| drop(packs.pop()), "no pack holds"),
        (|packs| packs.push(packs[0].clone()), "listed twice"),
        (|packs| packs[0].0.segments.clear(), "is empty"),
        (|packs| packs[0].0.segments[0].length += 1, "do not add up"),
        (
            |packs| packs[0].0.segments[0].offset = u64::MAX,
            "do not add up",
        ),
        (
            |packs| packs[0].0.segments[0].length = u64::MAX,
            "over the limit",
        ),
        (
            |packs| packs[0].0.segments[0].blob.digest = Digest::of("x"),
            "not in the contents",
        ),
        (
            |packs| packs[0].0.compressed.size = u64::MAX,
            "over the limit",
        ),
    ];
    for (lie, expected) in lies {
        let mut forgery = Forgery::small();
        lie(&mut forgery.packs);
        forgery.is_refused(expected);
    }
    let huge = header(
        &format!("index-v1-{}.json", Digest::of("").hex()),
        4 << 30,
        b'0',
    );
    assert!(refusal(&huge).contains("the index is over the limit"));
}

#[test]
fn a_pack_that_decodes_to_anything_else_is_refused() {
    let plain = zstd::decode_all(&Forgery::small().packs[0].1[..]).unwrap();
    let compress = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let gigabytes = compress(&vec![0; 1 << 24]).repeat(4000);
    let mut wide = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wide.window_log(limits::WINDOW_LOG + 1).unwrap();
    wide.write_all(&plain).unwrap();
    wide.flush().unwrap();
    for (bytes, expected) in [
        (
            compress(&plain[..plain.len() - 1]),
            "holds less than its index says",
        ),
        (
            [compress(&plain), gigabytes].concat(),
            "holds more than its index says",
        ),
        (
            [compress(&plain), b"trailing".to_vec()].concat(),
            "invalid: in pack",
        ),
        (compress(&plain.to_ascii_uppercase()), "expected sha256:"),
        (wide.finish().unwrap(), "too much memory"),
    ] {
        let mut forgery = Forgery::small();
        forgery.replace_pack(0, bytes);
        forgery.is_refused(expected);
    }
}

#[test]
fn a_bomb_that_declares_its_size_is_refused_unopened() {
    let mut sample = Sample::empty();
    let blob = Blob {
        digest: Digest::of("bomb"),
        size: 100 * limits::PACK,
    };
    sample.binary("kubelet", b"").files[0] = serde_json::from_value(json!({
        "path": "bin/kubelet", "size": blob.size, "digest": blob.digest,
    }))
    .unwrap();
    let packs = (0..100u8).map(|number| {
        let segment = Segment {
            blob,
            offset: u64::from(number) * limits::PACK,
            length: limits::PACK,
        };
        (
            Pack {
                reference: None,
                filtered: false,
                compressed: Blob::of([number]),
                segments: vec![segment],
            },
            vec![number],
        )
    });
    let contents = serde_json::to_string(&sample.lock).unwrap();
    Forgery {
        version: 1,
        base: None,
        contents,
        packs: packs.collect(),
    }
    .is_refused("would expand to");
}

#[test]
fn an_image_cannot_borrow_upstreams_digest() {
    let mut swapped_layer = Sample::small();
    swapped_layer.lock.images[2].layers[0].plain =
        swapped_layer.add(oci::PLAIN_LAYER, b"evil").blob();
    Forgery::of(&swapped_layer)
        .is_refused("example.com/web:1 (linux/amd64): its config names other layers");

    let mut swapped_manifest = Sample::small();
    swapped_manifest.lock.images[2].index = swapped_manifest.lock.images[1].index.clone();
    Forgery::of(&swapped_manifest).is_refused("its index does not list its manifest");
    swapped_manifest.lock.images[2].manifest = swapped_manifest.lock.images[1].manifest.clone();
    Forgery::of(&swapped_manifest).is_refused("its manifest names another config");
}

#[test]
fn one_large_config_cannot_be_parsed_without_end() {
    let mut forgery = Forgery::small();
    let mut lock = Sample::small().lock;
    let mut image = lock.images.remove(2);
    image.config.size = limits::DOCUMENT;
    for number in 0..300 {
        image.tag = Some(number.to_string());
        lock.images.push(image.clone());
    }
    forgery.contents = serde_json::to_string(&lock).unwrap();
    forgery.is_refused("over the limit of 2 GiB");
}

#[test]
fn a_patch_stays_within_its_base_and_the_limits() {
    let earlier = Blob {
        digest: Digest::of("earlier"),
        size: 1 << 30,
    };
    let patch = |blob, ranges: &[(u64, u64)]| {
        let mut forgery = Forgery::small();
        forgery.base = Some(Digest::of("base"));
        forgery.packs.truncate(1);
        let pack = &mut forgery.packs[0].0;
        pack.segments.truncate(1);
        pack.reference = Some(Reference {
            blob,
            ranges: ranges.to_vec(),
        });
        forgery
    };
    let sound = patch(earlier, &[(5, 100)]);
    Forgery {
        base: None,
        ..sound.clone()
    }
    .is_refused("not against the bundle's base");
    patch(sound.packs[0].0.segments[0].blob, &[]).is_refused("not against the bundle's base");
    patch(earlier, &[(0, limits::PATCH), (0, 1)]).is_refused("over the limit of 144 MiB");
    for range in [(u64::MAX, 2), (earlier.size, 1), (0, 0)] {
        patch(earlier, &[range]).is_refused("do not add up");
    }
}
