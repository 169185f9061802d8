//! Deletes the generations, images and blobs that only forgotten bundles needed.

use std::collections::BTreeSet;

use anyhow::Result;
use kbundle_bundles::Digest;
use kbundle_protocol::{GarbageCollect, HostImage, Share};

use super::blobs::Store;
use crate::{
    host::files,
    install::{images, programs},
    state::receipt,
};

pub fn run(
    store: &Store,
    GarbageCollect {
        keep,
        current,
        spared,
    }: GarbageCollect,
) -> Result<Option<Digest>> {
    let earlier = receipt::read()?.earlier;
    let forgotten = earlier.get(keep..).unwrap_or_default();
    let mut kept = Vec::new();
    // Those that are staged and have never run stay too.
    for bundle in store.bundles().iter().filter(|it| !forgotten.contains(it)) {
        match store.share(*bundle)? {
            // A rollback needs it, and nobody knows what it holds.
            None if earlier.contains(bundle) => return Ok(Some(*bundle)),
            share => kept.extend(share),
        }
    }
    kept.push(current);
    let dropped = forgotten
        .iter()
        .filter_map(|&bundle| store.share(bundle).transpose());
    let dropped: Vec<Share> = dropped.collect::<Result<_>>()?;

    let is_wanted = |image: &HostImage| {
        kept.iter().any(|share| share.images.contains(image.name()))
            || spared.iter().any(|name| image.answers_to(name))
    };
    let (staying, gone) = images::retain(store, is_wanted)?;
    for &digest in blobs(&gone, &dropped).difference(&blobs(&staying, &kept)) {
        files::remove(&store.blob(digest))?;
    }
    for share in dropped
        .iter()
        .filter(|share| !kept.iter().any(|kept| kept.generation == share.generation))
    {
        files::remove(&programs::place_of(share.generation))?;
    }
    forgotten
        .iter()
        .try_for_each(|&bundle| store.forget(bundle))?;
    receipt::update(|receipt| {
        receipt.earlier.truncate(keep);
        Ok(())
    })?;
    Ok(None)
}

/// What these need. A patch's base counts, since the patch may have to be applied again.
fn blobs(images: &[HostImage], shares: &[Share]) -> BTreeSet<Digest> {
    let of_images = images.iter().flat_map(HostImage::blobs_and_documents);
    let of_shares = shares
        .iter()
        .flat_map(|it| it.blobs.iter().chain(&it.patch_bases));
    of_images
        .map(|blob| blob.digest)
        .chain(of_shares.copied())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_base_of_a_patch_stays_as_long_as_its_delta() {
        let [base, other, patched] = ["base", "other", "patched"].map(Digest::of);
        let share = |blobs: &[Digest], bases: &[Digest]| Share {
            generation: Digest::of(""),
            images: Default::default(),
            blobs: blobs.iter().copied().collect(),
            patch_bases: bases.iter().copied().collect(),
        };
        let (old, delta) = ([share(&[base, other], &[])], [share(&[patched], &[base])]);
        assert_eq!(&blobs(&[], &old) - &blobs(&[], &delta), [other].into());
        assert!(blobs(&[], &delta).contains(&base));
    }
}
