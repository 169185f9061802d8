//! A bundle of the second recipe and a delta that patches it, as files that must stay readable and reproducible.

use std::{fs, path::Path, sync::Mutex};

use kbundle_bundles::{Bundle, Level, Purpose};

use crate::sample::{Sample, noise, save};

#[test]
fn the_stored_delta_is_rebuilt_and_its_patch_gives_the_new_layer() {
    let words = noise(1, 1 << 11);
    let word = |at: u8| words[usize::from(at) * 7..][..48].to_vec();
    let old = Vec::from_iter(noise(2, 6000).into_iter().flat_map(word));
    let new = [&old[..100_000], b"a change", &old[100_100..]].concat();
    let with_layer = |layer: &[u8]| {
        let mut sample = Sample::small();
        sample.lock.recipe = "v2-zstd-1.6.0".to_owned();
        sample.image("example.com/app", Purpose::Listed, &[], &[layer]);
        sample.add("a/b", &old);
        sample
    };
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/formats");
    let [base_path, delta_path] = ["bundle-v2.kb", "bundle-v2-patch.kb"].map(|it| formats.join(it));
    let [base, delta] = [&base_path, &delta_path].map(|it| Bundle::open(it).unwrap());
    base.verify(|_| {}).unwrap();
    assert!(fs::read(base_path).unwrap() == with_layer(&old).bytes(Level::Default));
    assert!(fs::read(delta_path).unwrap() == with_layer(&new).delta_on(&base));

    let (patched, old_file, given) = (delta.patched(), save(&old), Mutex::new(Vec::new()));
    let keep = |_: &_, bytes| {
        given.lock().unwrap().push(bytes);
        Ok(())
    };
    let find = |_| Some(old_file.path().to_owned());
    let is_patched = |blob: &_| patched.contains_key(blob);
    delta
        .unpack_onto(find, is_patched, |_| Ok(Vec::new()), keep, |_| {})
        .unwrap();
    assert!(given.into_inner().unwrap() == [new]);
}
