//! A file, or numbered parts, that appear by rename once they are complete.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    num::NonZeroU64,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use tempfile::{NamedTempFile, TempPath};

use super::media::{checksums_path, part_path};
use crate::{Blob, Digest, Hasher, limits};

/// Dropped before [`Output::commit`], it leaves nothing behind.
pub struct Output {
    path: PathBuf,
    part_size: Option<NonZeroU64>,
    whole: Hasher<io::Sink>,
    finished: Vec<(TempPath, Digest)>,
    current: Hasher<NamedTempFile>,
    room: u64,
}

/// What an [`Output`] left on disk.
#[derive(Debug)]
pub struct Written {
    /// The bytes of all files together.
    pub whole: Blob,
    pub files: Vec<PathBuf>,
}

impl Output {
    pub fn create(path: &Path, part_size: Option<NonZeroU64>) -> io::Result<Self> {
        // A rename would replace a device or a FIFO rather than write to it.
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        Ok(Self {
            path: path.into(),
            part_size,
            whole: Hasher::new(io::sink()),
            finished: Vec::new(),
            current: Hasher::new(temporary_beside(path)?),
            room: part_size.map_or(u64::MAX, NonZeroU64::get),
        })
    }

    /// Replaces a small file in one step.
    pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut output = Self::create(path, None)?;
        output.write_all(bytes)?;
        output.commit().map(drop)
    }

    pub fn commit(mut self) -> io::Result<Written> {
        let (last, file) = self.current.finish();
        file.as_file().sync_all()?;
        if self.part_size.is_none() {
            file.persist(&self.path)?;
            return Ok(Written {
                whole: last,
                files: vec![self.path],
            });
        }
        self.finished.push((file.into_temp_path(), last.digest));

        // An earlier build's further parts would be read as this one's.
        let surplus = (self.finished.len() + 1..).map(|number| part_path(&self.path, number));
        surplus
            .take_while(|path| path.exists())
            .try_for_each(fs::remove_file)?;
        let (mut files, mut checksums) = (Vec::new(), String::new());
        for (position, (part, digest)) in self.finished.into_iter().enumerate() {
            let path = part_path(&self.path, position + 1);
            part.persist(&path)?;
            let name = path.file_name().unwrap_or_default().display();
            checksums += &format!("{}  {name}\n", digest.hex());
            files.push(path);
        }
        Self::replace(&checksums_path(&self.path), checksums.as_bytes())?;
        Ok(Written {
            whole: self.whole.finish().0,
            files,
        })
    }

    fn start_part(&mut self, size: NonZeroU64) -> io::Result<()> {
        if self.finished.len() as u64 + 1 == limits::PARTS {
            return Err(io::Error::other(
                "it would take over 999 parts; choose larger ones",
            ));
        }
        let next = Hasher::new(temporary_beside(&self.path)?);
        let (blob, file) = std::mem::replace(&mut self.current, next).finish();
        file.as_file().sync_all()?;
        self.finished.push((file.into_temp_path(), blob.digest));
        self.room = size.get();
        Ok(())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(size) = self.part_size.filter(|_| !bytes.is_empty()) else {
            return self.current.write(bytes);
        };
        if self.room == 0 {
            self.start_part(size)?;
        }
        let fitting = self.room.min(bytes.len() as u64) as usize;
        let written = self.current.write(&bytes[..fitting])?;
        self.whole.write_all(&bytes[..written])?;
        self.room -= written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.current.flush()
    }
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let directory = path.parent().filter(|it| !it.as_os_str().is_empty());
    tempfile::Builder::new()
        .prefix(".kbundle-")
        .suffix(".partial")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory.unwrap_or(Path::new(".")))
}
