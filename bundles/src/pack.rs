//! Packs: the unit of compression, caching and transfer.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use serde::{Deserialize, Serialize};

use crate::{Blob, limits};

/// The length of the frame that a recipe starts each pack with.
pub(crate) const LABEL: usize = 40;

/// A zstd stream that decodes to its segments in order: alone, unless it is a patch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pack {
    pub compressed: Blob,
    /// Whether the stream holds blocks of the [filter](kbundle_filter).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub filtered: bool,
    /// Makes the pack a patch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<Reference>,
    pub segments: Vec<Segment>,
}

/// The parts of an earlier blob that a patch copies from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reference {
    pub blob: Blob,
    /// Offsets and lengths.
    pub ranges: Vec<(u64, u64)>,
}

impl Reference {
    pub fn size(&self) -> u64 {
        let lengths = self.ranges.iter().map(|range| range.1);
        lengths.fold(0, u64::saturating_add)
    }

    /// What zstd is given as its prefix. `base` holds the blob.
    pub fn prefix(&self, mut base: impl Read + Seek, filtered: bool) -> io::Result<Vec<u8>> {
        if self.size() > limits::PATCH {
            return Err(invalid("the patch is over the limit of 144 MiB"));
        }
        // The filter adds a little.
        let mut prefix = Vec::with_capacity(self.size() as usize / 4 * 5);
        for &(offset, length) in &self.ranges {
            base.seek(SeekFrom::Start(offset))?;
            if filtered {
                kbundle_filter::encode(&mut base, length, &mut prefix, |_| {})?;
            } else {
                let start = prefix.len();
                prefix.resize(start + length as usize, 0);
                base.read_exact(&mut prefix[start..])?;
            }
        }
        Ok(prefix)
    }
}

/// A run of a blob's bytes. A large blob spans packs, in the index's order and with rising offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Segment {
    pub blob: Blob,
    pub offset: u64,
    pub length: u64,
}

impl Segment {
    pub fn is_last(&self) -> bool {
        self.offset.checked_add(self.length) == Some(self.blob.size)
    }
}

impl Pack {
    /// The number of bytes it decodes to.
    pub fn plain_size(&self) -> u64 {
        let lengths = self.segments.iter().map(|segment| segment.length);
        lengths.fold(0, u64::saturating_add)
    }

    /// For a patch, the blob that it gives and the one that it needs.
    pub fn patches(&self) -> Option<(Blob, Blob)> {
        Some((self.segments.first()?.blob, self.reference.as_ref()?.blob))
    }

    /// Hands each segment's bytes to `each`, which need not read them all.
    ///
    /// Reads `self.compressed.size` bytes and no more. Checks no digest: the caller hashes what
    /// it keeps. Takes up to 256 MiB for the window. `prefix` is empty, or a patch's [`Reference::prefix`].
    pub fn decode(
        &self,
        compressed: impl Read,
        prefix: &[u8],
        mut each: impl FnMut(&Segment, &mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.plain_size() > limits::PACK {
            return Err(invalid("the pack is over the limit of 512 MiB"));
        }
        let compressed = Exactly(compressed.take(self.compressed.size));
        let mut compressed = BufReader::with_capacity(1 << 17, compressed);
        if self.reference.is_some() {
            // zstd would spend the prefix on this frame.
            compressed.read_exact(&mut [0; LABEL])?;
        }
        let mut decoder = zstd::Decoder::with_ref_prefix(compressed, prefix)?;
        decoder.window_log_max(limits::WINDOW_LOG)?;
        let mut decoder: Box<dyn Read + '_> = match self.filtered {
            true => Box::new(kbundle_filter::Decoder::new(decoder)),
            false => Box::new(decoder),
        };
        for segment in &self.segments {
            let mut bytes = Exactly(decoder.by_ref().take(segment.length));
            each(segment, &mut bytes)?;
            io::copy(&mut bytes, &mut io::sink())?;
        }
        match decoder.read(&mut [0])? {
            0 => Ok(()),
            _ => Err(invalid("the pack holds more than its index says")),
        }
    }
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// Makes an early end an error.
struct Exactly<R>(io::Take<R>);

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the pack holds less than its index says",
            )),
            read => Ok(read),
        }
    }
}
