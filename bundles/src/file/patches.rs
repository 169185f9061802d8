//! Chooses what a delta's changed programs and layers are patched against. This is part of the recipe.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Read},
};

use rayon::prelude::*;

use crate::{Artifact, Audience, Blob, Bundle, Lock, Platform, Reference, Segment, limits};

/// Below this, a patch saves too little to be worth needing the base.
const SMALLEST: u64 = 256 << 10;
/// What each patch of a large blob gives. The rest of the limit is for what has moved.
const PIECE: u64 = 96 << 20;
/// The unit in which a large base is referred to.
const TILE: u64 = 1 << 20;

/// For each blob that is patched, its pieces in order.
pub type Patches = BTreeMap<Blob, Vec<(Segment, Reference)>>;

/// The blobs of a delta that could be patches, and those of its base that they could be made from.
#[derive(Default)]
pub struct Candidates {
    families: BTreeMap<Name, Family>,
}

/// A program's path or an image's repository, and the hosts that get it.
type Name = (String, Platform, Audience);

#[derive(Default)]
struct Family {
    new: BTreeSet<Blob>,
    earlier: BTreeSet<Blob>,
}

/// The hash of 64 bytes that their content picks, so that it is found wherever they move to.
struct Anchor {
    hash: u64,
    offset: u64,
}

/// Each program of the lock, and each image with its plain layers.
fn members(lock: &Lock) -> Vec<(Name, Vec<Blob>)> {
    let mut members = Vec::new();
    for artifact in lock.artifacts() {
        match artifact {
            // The operator runs it from the bundle.
            Artifact::Binary(binary) if binary.name == "helm" => {}
            Artifact::Binary(binary) => members.extend(binary.files.iter().map(|file| {
                let name = (file.path.clone(), binary.platform, binary.only.clone());
                (name, vec![file.blob()])
            })),
            Artifact::Image(image) if !image.original_layers => members.push((
                (image.repository.clone(), image.platform, image.only.clone()),
                image.layers.iter().map(|it| it.plain).collect(),
            )),
            _ => {}
        }
    }
    members
}

impl Candidates {
    /// Only what the file of `base` carries counts, so that the same two inputs always give the same delta.
    pub(super) fn of(lock: &Lock, base: &Bundle, omitted: &BTreeSet<Blob>) -> Self {
        let (mut families, carried) = (BTreeMap::<_, Family>::new(), base.carried());
        // What the base has too is only packed for hosts that never had it.
        let mut whole = base.lock().blobs();
        let others = lock
            .artifacts()
            .filter(|it| !matches!(it, Artifact::Binary(_) | Artifact::Image(_)));
        whole.extend(others.flat_map(|it| it.blobs()));
        let mut kept = BTreeSet::new();
        for (name, blobs) in members(lock) {
            let is_new = |blob: &&Blob| blob.size >= SMALLEST && !whole.contains(blob);
            if blobs.iter().any(|it| is_new(&it)) {
                families
                    .entry(name)
                    .or_default()
                    .new
                    .extend(blobs.iter().filter(is_new));
                kept.extend(blobs);
            }
        }
        for (name, blobs) in members(base.lock()) {
            // A layer that a changed image keeps is not the one that was rebuilt.
            let serves = |blob: &Blob| {
                blob.size >= SMALLEST && carried.contains(blob) && !kept.contains(blob)
            };
            if let Some(family) = families.get_mut(&name) {
                family.earlier.extend(blobs.into_iter().filter(serves));
            }
        }
        // One that the delta carries for further hosts can't be a base in it.
        let packed = &lock.blobs() - omitted;
        for family in families.values_mut() {
            family.earlier.retain(|it| !packed.contains(it));
        }
        Self { families }
    }

    fn promising(&self) -> impl Iterator<Item = &Family> {
        self.families.values().filter(|it| !it.earlier.is_empty())
    }

    pub fn new_blobs(&self) -> BTreeSet<Blob> {
        self.promising().flat_map(|it| &it.new).copied().collect()
    }

    pub fn earlier_blobs(&self) -> BTreeSet<Blob> {
        self.promising()
            .flat_map(|it| &it.earlier)
            .copied()
            .collect()
    }

    /// Reads all of those blobs, each from `open`.
    pub fn choose<R: Read>(
        &self,
        open: impl Fn(Blob) -> io::Result<R> + Sync,
    ) -> io::Result<Patches> {
        let blobs = &self.new_blobs() | &self.earlier_blobs();
        let read = |&blob: &Blob| Ok((blob, anchors(open(blob)?)?));
        let anchors: HashMap<_, _> = blobs.par_iter().map(read).collect::<io::Result<_>>()?;

        let mut patches = Patches::new();
        for family in self.promising() {
            let mut holders = HashMap::<_, Vec<_>>::new();
            for &blob in &family.earlier {
                for hash in BTreeSet::from_iter(anchors[&blob].iter().map(|it| it.hash)) {
                    holders.entry(hash).or_default().push(blob);
                }
            }
            for &blob in &family.new {
                let votes = anchors[&blob].iter().filter_map(|it| holders.get(&it.hash));
                let Some(&(base, shared)) = ranked(votes.flatten().copied()).first() else {
                    continue;
                };
                let pieces = if blob.size.max(base.size) <= limits::PATCH {
                    vec![whole(blob, base)]
                } else if 8 * shared >= anchors[&blob].len() {
                    in_pieces(blob, &anchors[&blob], base, &anchors[&base])
                } else {
                    continue;
                };
                patches.entry(blob).or_insert(pieces);
            }
        }
        // Every host that gets a blob must have had its base.
        for family in self.families.values() {
            for blob in &family.new {
                let base = patches.get(blob).map(|pieces| pieces[0].1.blob);
                if base.is_some_and(|it| !family.earlier.contains(&it)) {
                    patches.remove(blob);
                }
            }
        }
        Ok(patches)
    }
}

/// About one for each 8 KiB.
fn anchors(mut input: impl Read) -> io::Result<Vec<Anchor>> {
    const MIXER: u64 = 0x9E37_79B9_7F4A_7C15;
    let (mut anchors, mut buffer) = (Vec::<Anchor>::new(), vec![0; 1 << 18]);
    let (mut hash, mut start) = (0u64, 0);
    while let count @ 1.. = input.read(&mut buffer)? {
        for (offset, &byte) in (start..).zip(&buffer[..count]) {
            hash = (hash << 1).wrapping_add((u64::from(byte) + 1).wrapping_mul(MIXER));
            // The distance keeps a short, repeated pattern from making millions.
            if hash >> 51 == 0 && anchors.last().is_none_or(|it| offset - it.offset >= 512) {
                anchors.push(Anchor { hash, offset });
            }
        }
        start += count as u64;
    }
    Ok(anchors)
}

/// With their counts: the most frequent first, and then the lowest.
fn ranked<T: Ord + Copy>(votes: impl Iterator<Item = T>) -> Vec<(T, usize)> {
    let mut counts = BTreeMap::new();
    votes.for_each(|vote| *counts.entry(vote).or_insert(0) += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts
}

fn whole(blob: Blob, base: Blob) -> (Segment, Reference) {
    let (offset, length, ranges) = (0, blob.size, vec![(0, base.size)]);
    (
        Segment {
            blob,
            offset,
            length,
        },
        Reference { blob: base, ranges },
    )
}

/// Gives each piece the tiles of the base that share most with it.
fn in_pieces(
    blob: Blob,
    own: &[Anchor],
    base: Blob,
    theirs: &[Anchor],
) -> Vec<(Segment, Reference)> {
    let tiles =
        HashMap::<_, _>::from_iter(theirs.iter().rev().map(|it| (it.hash, it.offset / TILE)));
    let piece = |offset: u64| {
        let length = PIECE.min(blob.size - offset);
        let [first, end] =
            [offset, offset + length].map(|at| own.partition_point(|it| it.offset < at));
        let votes = own[first..end]
            .iter()
            .filter_map(|it| tiles.get(&it.hash).copied());
        let best = ranked(votes)
            .into_iter()
            .take((limits::PATCH / TILE) as usize);
        let mut ranges = Vec::<(u64, u64)>::new();
        for start in BTreeSet::from_iter(best.map(|(tile, _)| tile * TILE)) {
            let length = TILE.min(base.size - start);
            match ranges.last_mut() {
                Some(last) if last.0 + last.1 == start => last.1 += length,
                _ => ranges.push((start, length)),
            }
        }
        (
            Segment {
                blob,
                offset,
                length,
            },
            Reference { blob: base, ranges },
        )
    };
    (0..blob.size).step_by(PIECE as usize).map(piece).collect()
}
