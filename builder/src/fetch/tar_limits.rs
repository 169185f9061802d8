//! Bounds a tar's headers. The `tar` crate reads long names and PAX records into memory, however large.

use std::{
    cell::Cell,
    io::{self, Read, Seek, SeekFrom},
};

/// What may lie between one entry's data and the next's. Paths and extended attributes are far smaller.
const HEADERS: u64 = 1 << 20;

/// The position in an archive beyond which nothing is read.
pub struct Fence(Cell<u64>);

pub struct Fenced<'a, R> {
    inner: R,
    position: u64,
    fence: &'a Fence,
}

impl Default for Fence {
    fn default() -> Self {
        Self(Cell::new(HEADERS))
    }
}

impl Fence {
    pub fn archive<R: Read>(&self, inner: R) -> tar::Archive<Fenced<'_, R>> {
        tar::Archive::new(Fenced {
            inner,
            position: 0,
            fence: self,
        })
    }

    /// Admits an entry's data and the next one's headers. Call it with each entry.
    pub fn pass(&self, entry: &tar::Entry<impl Read>) -> io::Result<()> {
        let stored = match entry.header().entry_type().is_gnu_sparse() {
            true => entry.header().entry_size()?.min(entry.size()),
            false => entry.size(),
        };
        let end = entry.raw_file_position().saturating_add(stored);
        self.0.set(end.saturating_add(HEADERS));
        Ok(())
    }
}

impl<R: Read> Read for Fenced<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = self.fence.0.get().saturating_sub(self.position);
        if room == 0 {
            return Err(io::Error::other(
                "an entry's name or header is over the limit of 1 MiB",
            ));
        }
        let read = self.inner.by_ref().take(room).read(buffer)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl<R: Seek> Seek for Fenced<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = self.inner.seek(to)?;
        Ok(self.position)
    }
}
