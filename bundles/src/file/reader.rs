//! Opening a bundle and reading its packs in place.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Read,
    ops::Range,
    path::Path,
    sync::Arc,
};

use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Error, Problem,
    framing::{self, BLOCK, First},
    media::Media,
};
use crate::{Blob, Digest, Index, Level, Lock, Pack, limits};

/// An open bundle. Every byte outside its packs has been checked.
#[derive(Debug)]
pub struct Bundle {
    pub(super) media: Arc<Media>,
    /// The entries of the index and the contents, as they were read.
    pub(super) head: Vec<u8>,
    index: Index,
    contents: Vec<u8>,
    lock: Lock,
    pack_starts: HashMap<Blob, u64>,
}

impl Bundle {
    /// Opens a bundle, or a split one given its first part.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let media = Arc::new(Media::open(path)?);
        let invalid = |problem: String| Problem::Invalid(problem).at(path);

        let index_blob = read_first_header(&media, path)?;
        let index_name = framing::index_name(index_blob.digest);
        let index_json = read_listing(&media, 0, &index_name, index_blob, "the index")?;
        let index: Index = parse(&index_json, "the index").map_err(|it| it.at(path))?;

        let mut at = framing::span(index_blob.size);
        let what = "the list of contents";
        let contents = read_listing(&media, at, framing::CONTENTS, index.contents, what)?;
        let lock = parse_contents(&contents).map_err(|it| it.at(path))?;
        index.check(&lock).map_err(invalid)?;
        at += framing::span(index.contents.size);

        let mut pack_starts = HashMap::new();
        for pack in &index.packs {
            pack_starts.insert(pack.compressed, at + BLOCK);
            at += framing::span(pack.compressed.size);
        }
        media.check_length(at + framing::TRAILER.len() as u64)?;
        expect(&media, at, &framing::TRAILER, "the end-of-archive marker")?;
        for pack in &index.packs {
            let what = format!("pack {}", pack.compressed.digest.short());
            let start = pack_starts[&pack.compressed] - BLOCK;
            check_frame(
                &media,
                start,
                &framing::pack_name(pack),
                pack.compressed.size,
                &what,
            )?;
        }

        let mut head = framing::entry(&index_name, &index_json);
        head.extend(framing::entry(framing::CONTENTS, &contents));
        Ok(Self {
            media,
            head,
            index,
            contents,
            lock,
            pack_starts,
        })
    }

    /// The digest of the list of contents: the same for every level, delta or split.
    pub fn id(&self) -> Digest {
        self.index.contents.digest
    }

    /// The list of contents as it is stored, which [`parse_contents`] reads.
    pub fn contents(&self) -> &[u8] {
        &self.contents
    }

    pub fn lock(&self) -> &Lock {
        &self.lock
    }

    pub fn packs(&self) -> &[Pack] {
        &self.index.packs
    }

    pub fn level(&self) -> Level {
        self.index.level
    }

    /// For a delta, the ID of the bundle that has the blobs it leaves out.
    pub fn base(&self) -> Option<Digest> {
        self.index.base
    }

    /// The blobs that its packs give without a base.
    pub fn carried(&self) -> BTreeSet<Blob> {
        let whole = self.packs().iter().filter(|it| it.reference.is_none());
        let segments = whole.flat_map(|pack| &pack.segments);
        segments.map(|segment| segment.blob).collect()
    }

    /// The blobs that it has patches for, each with the blob that those need.
    pub fn patched(&self) -> BTreeMap<Blob, Blob> {
        self.packs().iter().filter_map(Pack::patches).collect()
    }

    /// The size of the whole file.
    pub fn size(&self) -> u64 {
        self.media.len()
    }

    /// The name of the whole file, even if only its parts exist.
    pub fn path(&self) -> &Path {
        &self.media.whole
    }

    /// The one file, or the parts.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.media.paths()
    }

    /// A pack's compressed bytes from `offset` on, unchecked.
    pub fn pack_reader(
        &self,
        pack: &Pack,
        offset: u64,
    ) -> Result<impl Read + Send + 'static + use<>, Error> {
        let range = self.pack_range(pack)?;
        Ok(self
            .media
            .reader(range.start.saturating_add(offset)..range.end))
    }

    /// Checks the digest of a pack's compressed bytes.
    pub fn check_pack(&self, pack: &Pack) -> Result<(), Error> {
        let found = Blob::of_reader(self.pack_reader(pack, 0)?)
            .map_err(|error| Problem::Io(error).at(self.path()))?;
        self.compare_pack(pack, found)
    }

    pub(super) fn compare_pack(&self, pack: &Pack, found: Blob) -> Result<(), Error> {
        if found == pack.compressed {
            return Ok(());
        }
        let what = format!(
            "pack {}, which holds {}, does not match its digest",
            pack.compressed.digest.short(),
            self.describe_pack(pack),
        );
        Err(self.media.damaged(self.pack_range(pack)?, &what))
    }

    /// The artifacts with bytes in a pack, for messages.
    pub fn describe_pack(&self, pack: &Pack) -> String {
        const SHOWN: usize = 12;
        let blobs: BTreeSet<_> = pack.segments.iter().map(|segment| segment.blob).collect();
        let mut names: Vec<_> = (self.lock.artifacts())
            .filter(|artifact| artifact.blobs().iter().any(|blob| blobs.contains(blob)))
            .map(|artifact| match self.lock.platforms.len() {
                1 => artifact.name(),
                _ => artifact.to_string(),
            })
            .collect();
        if names.len() > SHOWN {
            let more = names.split_off(SHOWN).len();
            names.push(format!("and {more} more"));
        }
        names.join(", ")
    }

    fn pack_range(&self, pack: &Pack) -> Result<Range<u64>, Error> {
        match self.pack_starts.get(&pack.compressed) {
            Some(&start) => Ok(start..start + pack.compressed.size),
            None => {
                let problem = format!("it has no pack {}", pack.compressed.digest.short());
                Err(Problem::Invalid(problem).at(self.path()))
            }
        }
    }
}

fn read_first_header(media: &Arc<Media>, path: &Path) -> Result<Blob, Error> {
    let start = media.read(0..media.len().min(7))?;
    let first = match b"index-v".starts_with(&start) {
        true => framing::first(&media.read(0..BLOCK)?),
        false => First::Foreign,
    };
    let is_numbered = path
        .extension()
        .and_then(|it| it.to_str())
        .is_some_and(|it| it.len() == 3 && it.parse::<u16>().is_ok_and(|number| number > 1));
    match first {
        First::Index(blob) => Ok(blob),
        First::OtherVersion(version) => {
            Err(Problem::TooNew(format!("it is in bundle format {version}")).at(path))
        }
        First::Damaged => Err(media.damaged(0..BLOCK, "the header of the index is altered")),
        First::Foreign if is_numbered => Err(Problem::LaterPart.at(path)),
        First::Foreign => Err(Problem::NotABundle.at(path)),
    }
}

fn read_listing(
    media: &Arc<Media>,
    at: u64,
    name: &str,
    blob: Blob,
    what: &str,
) -> Result<Vec<u8>, Error> {
    if blob.size > limits::LISTING {
        let problem = format!("{what} is over the limit of 64 MiB");
        return Err(Problem::Invalid(problem).at(&media.whole));
    }
    let range = at + BLOCK..at + BLOCK + blob.size;
    let bytes = media.read(range.clone())?;
    if Blob::of(&bytes) != blob {
        return Err(media.damaged(range, &format!("{what} does not match its digest")));
    }
    check_frame(media, at, name, blob.size, what)?;
    Ok(bytes)
}

/// Checks the header before an entry and the padding after it.
fn check_frame(
    media: &Arc<Media>,
    at: u64,
    name: &str,
    size: u64,
    what: &str,
) -> Result<(), Error> {
    expect(
        media,
        at,
        &framing::header(name, size),
        &format!("the header of {what}"),
    )?;
    let padding = framing::padding(size);
    expect(
        media,
        at + BLOCK + size,
        padding,
        &format!("the padding after {what}"),
    )
}

fn expect(media: &Arc<Media>, at: u64, expected: &[u8], what: &str) -> Result<(), Error> {
    let found = media.read(at..at + expected.len() as u64)?;
    match (at..).zip(found).zip(expected).find(|((_, a), b)| a != *b) {
        Some(((at, _), _)) => Err(media.damaged(at..at + 1, &format!("{what} is altered"))),
        None => Ok(()),
    }
}

fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T, Problem> {
    serde_json::from_slice(json).map_err(|error| {
        let message: String = error.to_string().chars().take(400).collect();
        let message = crate::printable(&message);
        // Later releases add fields and variants, and expect earlier ones to refuse them.
        match message.split_once(", expected") {
            Some((unknown, _)) if unknown.starts_with("unknown ") => {
                Problem::TooNew(format!("{what} has an {unknown}"))
            }
            _ => Problem::Invalid(format!("in {what}, {message}")),
        }
    })
}

/// Reads a list of contents, from a bundle or from a host's store.
pub fn parse_contents(json: &[u8]) -> Result<Lock, Problem> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let what = "the list of contents";
    let Versioned { format } = parse(json, what)?;
    if format != Lock::FORMAT {
        return Err(Problem::TooNew(format!("{what} is in format {format}")));
    }
    let lock: Lock = parse(json, what)?;
    lock.check()
        .map_err(|error| Problem::Invalid(error.to_string()))?;
    Ok(lock)
}
