//! Packs: the unit of compression, caching and transfer.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::{Blob, limits};

/// A zstd stream that decodes, alone, to its segments in order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pack {
    pub compressed: Blob,
    /// Whether the stream holds blocks of the [filter](kbundle_filter).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub filtered: bool,
    pub segments: Vec<Segment>,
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

    /// Hands each segment's bytes to `each`, which need not read them all.
    ///
    /// Reads `self.compressed.size` bytes and no more. Checks no digest: the caller hashes what
    /// it keeps. Takes up to 256 MiB for the window.
    pub fn decode(
        &self,
        compressed: impl Read,
        mut each: impl FnMut(&Segment, &mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.plain_size() > limits::PACK {
            return Err(invalid("the pack is over the limit of 512 MiB"));
        }
        let mut decoder = zstd::Decoder::new(Exactly(compressed.take(self.compressed.size)))?;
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
