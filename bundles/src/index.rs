//! The index: which pack holds which bytes.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, Lock, Pack, Reference, Segment, limits};

/// A bundle's first entry. It fixes every other byte of the file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Index {
    /// The list of contents, whose digest is the bundle's ID.
    pub contents: Blob,
    pub level: Level,
    /// In a delta, the ID of the bundle that has the blobs it leaves out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Digest>,
    pub packs: Vec<Pack>,
}

/// How hard a build compresses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Fast,
    #[default]
    Default,
    Max,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fast => "fast",
            Self::Default => "default",
            Self::Max => "max",
        })
    }
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Fast, Self::Default, Self::Max]
            .into_iter()
            .find(|level| level.to_string() == text)
            .ok_or("expected fast, default or max")
    }
}

impl Index {
    /// Checks the limits, and that the packs hold each of the lock's blobs once and nothing else.
    /// A delta may leave blobs out.
    pub fn check(&self, lock: &Lock) -> Result<(), String> {
        self.check_sizes()?;
        self.check_patches()?;
        let mut absent = lock.blobs();
        let mut unfinished: Option<&Segment> = None;
        for pack in &self.packs {
            for (position, segment) in pack.segments.iter().enumerate() {
                let Segment {
                    blob,
                    offset,
                    length,
                } = *segment;
                let in_order = match unfinished {
                    Some(last) => {
                        position == 0 && last.blob == blob && last.offset + last.length == offset
                    }
                    None => offset == 0,
                };
                if !in_order || length > blob.size - offset || (length == 0 && blob.size > 0) {
                    return Err(format!("the segments of {} do not add up", blob.digest));
                }
                if offset == 0 && !absent.remove(&blob) {
                    return Err(format!("{blob} is packed twice, or is not in the contents"));
                }
                unfinished = (!segment.is_last()).then_some(segment);
            }
        }
        match (unfinished, absent.first()) {
            (Some(segment), _) => Err(format!("no pack holds the end of {}", segment.blob)),
            (_, Some(blob)) if self.base.is_none() => Err(format!("no pack holds {blob}")),
            _ => Ok(()),
        }
    }

    fn check_patches(&self) -> Result<(), String> {
        let base = |pack: &Pack| pack.reference.as_ref().map(|it| it.blob);
        let segments = self.packs.iter().flat_map(|pack| &pack.segments);
        let packed = BTreeSet::from_iter(segments.map(|it| it.blob.digest));
        for (place, pack) in self.packs.iter().enumerate() {
            let name = pack.compressed.digest.short();
            if place > 0
                && pack.segments[0].offset > 0
                && base(pack) != base(&self.packs[place - 1])
            {
                return Err(format!("pack {name} continues a blob from another base"));
            }
            let Some(reference) = &pack.reference else {
                continue;
            };
            if self.base.is_none() || packed.contains(&reference.blob.digest) {
                return Err(format!(
                    "pack {name} is a patch, but not against the bundle's base"
                ));
            }
            if pack.plain_size().max(reference.size()) > limits::PATCH {
                return Err(format!("the patch {name} is over the limit of 144 MiB"));
            }
            let is_inside = |&(offset, length): &(u64, u64)| {
                length > 0 && offset.saturating_add(length) <= reference.blob.size
            };
            if pack.segments.len() > 1 || !reference.ranges.iter().all(is_inside) {
                return Err(format!("the ranges of the patch {name} do not add up"));
            }
        }
        Ok(())
    }

    fn check_sizes(&self) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        let (mut compressed, mut plain) = (0, 0);
        for pack in &self.packs {
            let name = pack.compressed.digest.short();
            if pack.plain_size() > limits::PACK || pack.compressed.size > limits::COMPRESSED_PACK {
                return Err(format!("pack {name} is over the limit of 512 MiB"));
            }
            if pack.segments.is_empty() || !seen.insert(pack.compressed.digest) {
                return Err(format!("pack {name} is empty or listed twice"));
            }
            compressed += pack.compressed.size;
            let copied = pack.reference.as_ref().map_or(0, Reference::size);
            plain += pack.plain_size().saturating_sub(copied);
        }
        if plain > limits::expansion(compressed) {
            return Err(format!(
                "{compressed} bytes would expand to {plain}, over the limit of 200 times plus 4 GiB"
            ));
        }
        Ok(())
    }
}
