//! Files by name, in a directory or in a tar that is read in place.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::limits;

use crate::fetch::{
    compression::{Compression, decompressed},
    tar_limits::Fence,
};

pub enum Tree {
    Directory(PathBuf),
    Tar {
        file: Arc<File>,
        members: HashMap<String, Member>,
    },
}

pub enum Member {
    File(Range<u64>),
    /// `docker save` links a layer that it has already written.
    Link(String),
}

impl Tree {
    pub fn open(path: &Path, scratch: impl FnOnce() -> io::Result<File>) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        let mut file = File::open(path)?;
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0)?;
        if Compression::of(&magic) != Compression::None {
            let limit = limits::expansion(file.metadata()?.len());
            let mut plain = decompressed(file)?.take(limit);
            file = scratch()?;
            io::copy(&mut plain, &mut file)?;
            io::Seek::rewind(&mut file)?;
        }
        let members = list(&file).context("it is neither a directory nor a whole tar archive")?;
        Ok(Self::Tar {
            file: Arc::new(file),
            members,
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.reader(name).is_ok()
    }

    pub fn reader(&self, name: &str) -> Result<Box<dyn Read>> {
        let name = normalised(name);
        let missing = || format!("it has no {name}");
        let (file, members) = match self {
            Self::Directory(root) => {
                return Ok(Box::new(
                    File::open(root.join(&name)).with_context(missing)?,
                ));
            }
            Self::Tar { file, members } => (file, members),
        };
        let member = match members.get(&name) {
            Some(Member::Link(target)) => members.get(target),
            member => member,
        };
        match member {
            Some(Member::File(range)) => Ok(Box::new(Slice(Arc::clone(file), range.clone()))),
            _ => Err(anyhow::Error::msg(missing())),
        }
    }

    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader(name)?
            .take(limits::DOCUMENT + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= limits::DOCUMENT,
            "{name} is over the limit of 8 MiB"
        );
        Ok(bytes)
    }
}

fn list(file: &File) -> Result<HashMap<String, Member>> {
    let length = file.metadata()?.len();
    let (mut members, mut listed, fence) = (HashMap::new(), 0, Fence::default());
    for entry in fence.archive(file).entries_with_seek()? {
        let entry = entry?;
        fence.pass(&entry)?;
        let name = normalised(&String::from_utf8_lossy(&entry.path_bytes()));
        let target = entry.link_name_bytes().unwrap_or_default();
        let target = String::from_utf8_lossy(&target);
        listed += (name.len() + target.len()) as u64;
        ensure!(
            listed <= limits::LISTING,
            "its names together are over the limit of 64 MiB"
        );
        let start = entry.raw_file_position();
        let end = start.saturating_add(entry.size());
        let member = match entry.header().entry_type() {
            tar::EntryType::Regular => Member::File(start..end),
            tar::EntryType::Symlink => Member::Link(normalised(&format!("{name}/../{target}"))),
            tar::EntryType::Link => Member::Link(normalised(&target)),
            _ => continue,
        };
        ensure!(end <= length, "it ends in the middle of {name}");
        members.insert(name, member);
    }
    Ok(members)
}

/// Resolves `.` and `..` without ever leaving the root.
fn normalised(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

struct Slice(Arc<File>, Range<u64>);

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, range) = self;
        let wanted = (range.end - range.start).min(buffer.len() as u64) as usize;
        let read = file.read_at(&mut buffer[..wanted], range.start)?;
        range.start += read as u64;
        Ok(read)
    }
}
