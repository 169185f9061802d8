//! How a lock becomes packs. Locks name their recipe, so a released one never changes:
//! other grouping, other parameters or another zstd make a new recipe beside it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Read, Seek, SeekFrom, Write},
};

use zstd::zstd_safe::{self, CParameter};

use super::{Bundle, Candidates, Patches, to_json};
use crate::{
    Artifact, Audience, Blob, Digest, Hasher, Level, Lock, Pack, Platform, Purpose, Reference,
    Segment, limits,
};

const ZSTD_VERSION: u32 = 1_06_00;
/// The magic number and length of a skippable zstd frame of 32 bytes.
const LABEL_FRAME: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 32, 0, 0, 0];

/// Proof that this kbundle can reproduce a lock's recipe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Recipe {
    version: Version,
    level: Level,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Version {
    One,
    /// Takes the addresses out of programs.
    Two,
}

impl Version {
    const ALL: [Self; 2] = [Self::One, Self::Two];

    const fn name(self) -> &'static str {
        match self {
            Self::One => "v1-zstd-1.6.0",
            Self::Two => "v2-zstd-1.6.0",
        }
    }
}

/// A pack before it is compressed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PackPlan {
    recipe: Recipe,
    pub reference: Option<Reference>,
    pub segments: Vec<Segment>,
}

/// Blobs that are compressed together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    /// `None` for Kubernetes and its runtime, which share much code. Other artifacts are packed
    /// apart, so that adding one leaves the other packs as they are.
    apart: Option<String>,
    platforms: BTreeSet<Platform>,
    audience: Audience,
}

impl Recipe {
    /// The recipe that new locks get.
    pub const NAME: &str = Version::Two.name();

    pub fn of(lock: &Lock, level: Level) -> Result<Self, String> {
        let Some(version) = Version::ALL.into_iter().find(|it| it.name() == lock.recipe) else {
            return Err(format!(
                "the lock names the recipe {}, and this kbundle has only {}; use a newer kbundle",
                lock.recipe,
                Version::ALL.map(Version::name).join(" and "),
            ));
        };
        if zstd_safe::version_number() != ZSTD_VERSION {
            return Err(format!(
                "this kbundle was linked with zstd {}, so it can't follow the recipe {}; \
                 install it with `cargo install --locked`",
                zstd_safe::version_string(),
                lock.recipe,
            ));
        }
        Ok(Self { version, level })
    }

    /// What a delta on `base` might patch.
    pub fn candidates(self, lock: &Lock, base: &Bundle, omitted: &BTreeSet<Blob>) -> Candidates {
        match self.version {
            Version::One => Candidates::default(),
            Version::Two => Candidates::of(lock, base, omitted),
        }
    }

    /// The layouts that a delta takes the smallest of. Kubernetes's programs can have more in common with each other than with
    /// their earlier selves, so the second leaves them whole.
    pub fn delta_plans(
        self,
        lock: &Lock,
        omitted: &BTreeSet<Blob>,
        patches: &Patches,
    ) -> [Vec<PackPlan>; 2] {
        let core = groups(lock, omitted)
            .into_iter()
            .filter(|it| it.0.apart.is_none());
        let core = BTreeSet::from_iter(core.flat_map(|it| it.1));
        [BTreeSet::new(), core].map(|whole| {
            let patches = patches.iter().filter(|it| !whole.contains(it.0));
            let mut plans = self.plan(
                lock,
                &omitted
                    .iter()
                    .chain(patches.clone().map(|it| it.0))
                    .copied()
                    .collect(),
            );
            plans.extend(
                patches
                    .flat_map(|it| it.1)
                    .map(|(segment, reference)| PackPlan {
                        recipe: self,
                        reference: Some(reference.clone()),
                        segments: vec![*segment],
                    }),
            );
            plans
        })
    }

    /// Lays out the lock's blobs, except those that a delta leaves to its base.
    pub fn plan(self, lock: &Lock, omitted: &BTreeSet<Blob>) -> Vec<PackPlan> {
        let mut plans = Vec::new();
        for blobs in groups(lock, omitted).into_values() {
            // Zero, so that each group starts a pack.
            let mut room = 0;
            for blob in blobs {
                if room == 0 || blob.size > room {
                    plans.push(Vec::new());
                    room = limits::PACK;
                }
                for offset in (0..blob.size.max(1)).step_by(limits::PACK as usize) {
                    if offset > 0 {
                        plans.push(Vec::new());
                    }
                    let length = limits::PACK.min(blob.size - offset);
                    let last = plans.len() - 1;
                    plans[last].push(Segment {
                        blob,
                        offset,
                        length,
                    });
                }
                room = room.saturating_sub(blob.size);
            }
        }
        plans
            .into_iter()
            .map(|segments| PackPlan {
                recipe: self,
                reference: None,
                segments,
            })
            .collect()
    }
}

/// Puts each blob in one group, which serves everyone who needs it.
fn groups(lock: &Lock, omitted: &BTreeSet<Blob>) -> BTreeMap<Group, Vec<Blob>> {
    let apart = |artifact: Artifact| match artifact {
        Artifact::Binary(binary) if binary.name != "helm" => None,
        Artifact::Image(image) if image.purpose.is_kubeadms() => None,
        Artifact::Image(image) => Some(image.name()),
        _ => Some(format!("{} {}", artifact.kind(), artifact.name())),
    };
    let mut artifacts: Vec<_> = lock.artifacts().collect();
    artifacts.sort_by_cached_key(|&artifact| (apart(artifact), closeness(artifact)));

    let mut order = Vec::new();
    let mut group_of = HashMap::new();
    for artifact in artifacts {
        for blob in artifact
            .blobs()
            .into_iter()
            .filter(|it| !omitted.contains(it))
        {
            let group = group_of.entry(blob).or_insert_with(|| {
                order.push(blob);
                Group {
                    apart: apart(artifact),
                    platforms: BTreeSet::new(),
                    audience: artifact.only().clone(),
                }
            });
            group.platforms.extend(artifact.platform());
            group.audience = group.audience.union(artifact.only());
        }
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for blob in order {
        if let Some(group) = group_of.remove(&blob) {
            groups.entry(group).or_default().push(blob);
        }
    }
    groups
}

/// Orders artifacts so that those built from the same libraries fall within one window.
fn closeness(artifact: Artifact) -> u8 {
    match artifact {
        Artifact::Binary(binary) => match binary.name.as_str() {
            "kubeadm" | "kubelet" | "kubectl" => 2,
            "containerd" | "crictl" => 1,
            _ => 0,
        },
        Artifact::Image(image) => match image.purpose {
            Purpose::Coredns | Purpose::Etcd | Purpose::Pause => 4,
            _ => 3,
        },
        _ => 0,
    }
}

impl PackPlan {
    pub fn plain_size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.length).sum()
    }

    /// Identifies the bytes that [`PackPlan::compress`] writes.
    pub fn key(&self) -> Digest {
        let Recipe { version, level } = self.recipe;
        Digest::of(match &self.reference {
            None => to_json(&(version.name(), level, &self.segments)),
            Some(reference) => to_json(&(version.name(), level, &self.segments, reference)),
        })
    }

    /// The filter finds a program by its header, so it would treat the same bytes differently in pieces that are cut elsewhere.
    fn is_filtered(&self) -> bool {
        let is_in_pieces =
            |it: &Reference| it.blob.size.max(self.segments[0].blob.size) > limits::PATCH;
        self.recipe.version != Version::One && !self.reference.as_ref().is_some_and(is_in_pieces)
    }

    /// The pack whose bytes are `compressed`.
    pub fn pack(&self, compressed: Blob) -> Pack {
        Pack {
            compressed,
            filtered: self.is_filtered(),
            reference: self.reference.clone(),
            segments: self.segments.clone(),
        }
    }

    /// The pack's first bytes, which zstd skips. They keep two packs of equal data from sharing
    /// a name, and tell a cache what it holds.
    pub fn label(&self) -> Vec<u8> {
        [&LABEL_FRAME[..], self.key().as_bytes()].concat()
    }

    /// Compresses the segments. `open` gives a blob, and `progress` hears of plain bytes.
    pub fn compress<R: Read + Seek>(
        &self,
        open: impl Fn(Blob) -> io::Result<R>,
        output: impl Write,
        progress: impl Fn(u64),
    ) -> io::Result<Pack> {
        let mut output = Hasher::new(output);
        output.write_all(&self.label())?;
        let prefix = self.prefix(&open)?;
        let mut encoder = zstd::Encoder::with_ref_prefix(output, 0, &prefix)?;
        for parameter in parameters(self.recipe.level) {
            encoder.set_parameter(*parameter)?;
        }
        match self.recipe.version {
            Version::One => encoder.set_pledged_src_size(Some(self.plain_size()))?,
            // The filter's output has no known size, and zstd would set up for a large one.
            Version::Two => encoder.set_parameter(CParameter::WindowLog(self.window_log()))?,
        }
        for segment in &self.segments {
            let (mut bytes, length) = (open(segment.blob)?, segment.length);
            bytes.seek(SeekFrom::Start(segment.offset))?;
            match self.is_filtered() {
                false => copy(bytes, length, &mut encoder, &progress)?,
                true => kbundle_filter::encode(bytes, length, &mut encoder, &progress)?,
            }
        }
        Ok(self.pack(encoder.finish()?.finish().0))
    }

    /// Empty, unless this is a patch.
    pub fn prefix<R: Read + Seek>(
        &self,
        open: impl Fn(Blob) -> io::Result<R>,
    ) -> io::Result<Vec<u8>> {
        match &self.reference {
            None => Ok(Vec::new()),
            Some(reference) => reference.prefix(open(reference.blob)?, self.is_filtered()),
        }
    }

    fn window_log(&self) -> u32 {
        let most = match (self.recipe.level, &self.reference) {
            (Level::Fast, None) => 27,
            _ => limits::WINDOW_LOG,
        };
        (self.plain_size() + self.reference.as_ref().map_or(0, Reference::size))
            .next_power_of_two()
            .ilog2()
            .clamp(10, most)
    }
}

/// In whole buffers, so that zstd sees the same calls however the reads fall.
fn copy(
    mut input: impl Read,
    length: u64,
    output: &mut impl Write,
    progress: impl Fn(u64),
) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 17];
    for done in (0..length).step_by(buffer.len()) {
        let count = (length - done).min(buffer.len() as u64);
        let chunk = &mut buffer[..count as usize];
        input.read_exact(chunk)?;
        output.write_all(chunk)?;
        progress(count);
    }
    Ok(())
}

fn parameters(level: Level) -> &'static [CParameter] {
    use CParameter::{CompressionLevel, EnableLongDistanceMatching, WindowLog};
    match level {
        Level::Fast => &[
            CompressionLevel(1),
            WindowLog(27),
            EnableLongDistanceMatching(true),
        ],
        Level::Default => &[
            CompressionLevel(7),
            WindowLog(28),
            EnableLongDistanceMatching(true),
        ],
        Level::Max => &[
            CompressionLevel(19),
            WindowLog(28),
            EnableLongDistanceMatching(true),
        ],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zstd_is_the_one_that_the_recipe_names() {
        assert_eq!(zstd_safe::version_number(), ZSTD_VERSION);
        assert_eq!(
            Recipe::NAME,
            format!("v2-zstd-{}", zstd_safe::version_string())
        );
    }
}
