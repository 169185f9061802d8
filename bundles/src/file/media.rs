//! A bundle's bytes where they lie: in one file, or in numbered parts.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Error, Problem, suffixed};
use crate::{Blob, limits};

pub fn part_path(whole: &Path, number: usize) -> PathBuf {
    suffixed(whole, &format!(".{number:03}"))
}

/// Where a split bundle's parts are listed in `sha256sum`'s format.
pub fn checksums_path(whole: &Path) -> PathBuf {
    suffixed(whole, ".parts.sha256")
}

#[derive(Debug)]
pub struct Media {
    /// The name of the unsplit file, whether or not that exists.
    pub whole: PathBuf,
    split: bool,
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    path: PathBuf,
    file: File,
    range: Range<u64>,
}

impl Part {
    fn open(path: PathBuf, start: u64) -> Result<Self, Error> {
        let open = || {
            // Checked first, because opening a FIFO would wait for a writer.
            if !fs::metadata(&path)?.is_file() {
                return Err(io::Error::other(
                    "not a regular file; a bundle is read in place",
                ));
            }
            let mut file = File::open(&path)?;
            let length = file.seek(io::SeekFrom::End(0))?;
            Ok((file, start..start.saturating_add(length)))
        };
        let (file, range) = open().map_err(|error| Problem::Io(error).at(&path))?;
        Ok(Self { path, file, range })
    }

    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn truncated(&self, expected: &str) -> Error {
        Problem::Truncated(format!("it has {} of {expected} bytes", self.len())).at(&self.path)
    }
}

impl Media {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (whole, split) = match path.extension() {
            Some(number) if number == "001" => (path.with_extension(""), true),
            _ => (path.into(), !path.exists() && part_path(path, 1).exists()),
        };
        let first = if split {
            part_path(&whole, 1)
        } else {
            whole.clone()
        };
        let mut media = Self {
            parts: vec![Part::open(first, 0)?],
            whole,
            split,
        };
        while split && (media.parts.len() as u64) < limits::PARTS && media.next_part().exists() {
            media
                .parts
                .push(Part::open(media.next_part(), media.len())?);
        }
        Ok(media)
    }

    pub fn len(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.range.end)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.parts.iter().map(|part| part.path.as_path())
    }

    fn next_part(&self) -> PathBuf {
        part_path(&self.whole, self.parts.len() + 1)
    }

    fn parts_in(&self, range: &Range<u64>) -> &[Part] {
        let first = self
            .parts
            .partition_point(|part| part.range.end <= range.start);
        let first = first.min(self.parts.len() - 1);
        let end = self
            .parts
            .partition_point(|part| part.range.start < range.end);
        &self.parts[first..end.max(first + 1)]
    }

    pub fn reader(self: &Arc<Self>, range: Range<u64>) -> Reader {
        Reader {
            media: Arc::clone(self),
            range,
        }
    }

    /// Reads a range that the caller has bounded.
    pub fn read(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<u8>, Error> {
        if range.end > self.len() {
            return Err(self.too_short(range.end, "at least "));
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = self.reader(range).read_exact(&mut bytes);
        read.map_err(|error| Problem::Io(error).at(&self.whole))?;
        Ok(bytes)
    }

    pub fn check_length(&self, expected: u64) -> Result<(), Error> {
        if self.len() < expected {
            return Err(self.too_short(expected, ""));
        }
        if self.len() > expected {
            let what = format!(
                "it has {} bytes more than its index says",
                self.len() - expected
            );
            return Err(self.damaged(expected..self.len(), &what));
        }
        Ok(())
    }

    fn too_short(&self, expected: u64, bound: &str) -> Error {
        let last = &self.parts[self.parts.len() - 1];
        match self.short_part() {
            Some(error) => error,
            None if !self.split || last.len() < self.part_size() => {
                let expected = expected - last.range.start;
                let expected = if self.split {
                    expected.min(self.part_size())
                } else {
                    expected
                };
                last.truncated(&format!("{bound}{expected}"))
            }
            None if self.parts.len() == 1 => {
                Problem::MissingPart(", or the first is truncated").at(self.next_part())
            }
            None => Problem::MissingPart("").at(self.next_part()),
        }
    }

    /// The size that all parts but the last were written with: the commonest, then the largest.
    fn part_size(&self) -> u64 {
        let count = |size: u64| self.parts.iter().filter(|part| part.len() == size).count();
        let sizes = self.parts.iter().map(Part::len);
        sizes
            .max_by_key(|&size| (size > 0, count(size), size))
            .unwrap_or_default()
    }

    /// A short part before the last shifts every later byte, so it explains any other damage.
    fn short_part(&self) -> Option<Error> {
        let size = self.part_size();
        let part = self
            .parts
            .split_last()?
            .1
            .iter()
            .find(|part| part.len() < size)?;
        Some(part.truncated(&size.to_string()))
    }

    /// Blames the part that holds `range`, or those that it spans.
    pub fn damaged(&self, range: Range<u64>, what: &str) -> Error {
        if let Some(error) = self.short_part() {
            return error;
        }
        let suspects = self.parts_in(&range);
        if let Some(part) = self.first_differing(suspects) {
            return Problem::Damaged(what.to_owned()).at(&part.path);
        }
        match suspects {
            [first, .., last] => {
                let (first, last) = (first.path.display(), last.path.display());
                Problem::Damaged(format!("{what}, in one of {first} to {last}")).at(&self.whole)
            }
            _ => Problem::Damaged(what.to_owned()).at(&suspects[0].path),
        }
    }

    /// The checksum list is not trusted: it only narrows down damage that is already known.
    fn first_differing<'a>(&self, suspects: &'a [Part]) -> Option<&'a Part> {
        let list = checksums_path(&self.whole);
        if suspects.len() < 2 || !list.is_file() {
            return None;
        }
        let list = io::read_to_string(File::open(list).ok()?.take(1 << 20)).ok()?;
        suspects.iter().find(|part| {
            let number = part.path.extension().and_then(|it| it.to_str());
            let line = list
                .lines()
                .find(|line| number.is_some_and(|it| line.ends_with(it)));
            let found = File::open(&part.path).and_then(Blob::of_reader);
            matches!((line, found), (Some(line), Ok(found)) if !line.contains(&found.digest.hex()))
        })
    }
}

/// Reads a range across parts. Any number can be open at once.
pub struct Reader {
    media: Arc<Media>,
    range: Range<u64>,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.range.is_empty() || buffer.is_empty() {
            return Ok(0);
        }
        let part = &self.media.parts_in(&self.range)[0];
        let available = self
            .range
            .end
            .min(part.range.end)
            .saturating_sub(self.range.start);
        let wanted = available.min(buffer.len() as u64) as usize;
        let named = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("reading {}: {error}", part.path.display()),
            )
        };
        let offset = self.range.start - part.range.start;
        match part
            .file
            .read_at(&mut buffer[..wanted], offset)
            .map_err(named)?
        {
            0 => Err(named(io::Error::other("it was truncated while in use"))),
            read => {
                self.range.start += read as u64;
                Ok(read)
            }
        }
    }
}
