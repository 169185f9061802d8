//! Seeded property tests: a failure here fails the same way everywhere.

use std::{collections::BTreeSet, io::Write, num::NonZeroU64, sync::Mutex};

use kbundle_bundles::{Bundle, Level, Output, Platform, Purpose};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select, subsequence},
    test_runner::RngSeed,
};

use crate::sample::{Sample, save, verify};

fn samples() -> impl Strategy<Value = Sample> {
    // Few and short, so that artifacts often share blobs.
    let content = || vec(0..3u8, 0..3).prop_map(|bytes| bytes.repeat(300));
    let image = (
        select(&[Purpose::Listed, Purpose::Etcd][..]),
        select(&[Platform::Amd64, Platform::Arm64][..]),
        subsequence(&["control-plane", "gpu"][..], 0..=2),
        vec(content(), 0..4),
    );
    (vec(content(), 0..3), vec(image, 0..6)).prop_map(|(binaries, images)| {
        let mut sample = Sample::empty();
        for (number, content) in binaries.iter().enumerate() {
            sample.binary(&format!("program{number}"), content);
        }
        for (number, (purpose, platform, only, layers)) in images.iter().enumerate() {
            let layers = Vec::from_iter(layers.iter().map(Vec::as_slice));
            sample.image(
                &format!("example.com/image{number}"),
                *purpose,
                only,
                &layers,
            );
            sample.lock.images[number].platform = *platform;
            sample.lock.platforms.insert(*platform);
        }
        sample
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_written_is_read_back_however_it_is_split(sample in samples(), part_size in 700..9000u64) {
        let directory = tempfile::tempdir().unwrap();
        let mut output = Output::create(&directory.path().join("a.kb"), NonZeroU64::new(part_size)).unwrap();
        output.write_all(&sample.bytes(Level::Fast)).unwrap();
        let bundle = Bundle::open(&output.commit().unwrap().files[0]).unwrap();
        prop_assert_eq!(bundle.lock(), &sample.lock);

        let seen = Mutex::new(Vec::new());
        let keep = |blob: &_, bytes: Vec<u8>| {
            assert_eq!(bytes, sample.content(blob));
            seen.lock().unwrap().push(*blob);
            Ok(())
        };
        bundle.unpack(|_| true, |_| Ok(Vec::new()), keep, |_| {}).unwrap();
        let mut seen = seen.into_inner().unwrap();
        seen.sort();
        prop_assert_eq!(seen, Vec::from_iter(sample.lock.blobs()));
    }

    #[test]
    fn a_host_that_needs_part_of_a_pack_needs_all_of_it(sample in samples()) {
        for platform in [Platform::Amd64, Platform::Arm64] {
            for host in [&["worker"][..], &["worker", "gpu"], &["control-plane"]] {
                let needed = |test: &dyn Fn(kbundle_bundles::Artifact) -> bool| -> BTreeSet<_> {
                    sample.lock.artifacts().filter(|it| test(*it)).flat_map(|it| it.blobs()).collect()
                };
                let by_platform = needed(&|it| it.platform() == Some(platform));
                let by_role = needed(&|it| it.only().includes(host.iter().copied()));
                for (pack, _) in sample.packs(Level::Fast) {
                    for needed in [&by_platform, &by_role] {
                        let count = pack.segments.iter().filter(|it| needed.contains(&it.blob)).count();
                        prop_assert!(count == 0 || count == pack.segments.len());
                    }
                }
            }
        }
    }

    #[test]
    fn any_splice_is_refused(sample in samples(), at: Index, cut in 0..600usize, insert in vec(any::<u8>(), 0..600)) {
        let honest = sample.bytes(Level::Fast);
        let at = at.index(honest.len());
        let spliced = [&honest[..at], &insert, &honest[honest.len().min(at + cut)..]].concat();
        prop_assert_eq!(verify(save(&spliced).path()).is_ok(), spliced == honest);
    }
}
