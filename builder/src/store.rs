//! The local content-addressed store. No content in it is trusted: a blob is hashed before a
//! process first uses it. Entries appear by rename, so any number of builds can share it.

use std::{
    collections::{HashMap, HashSet},
    env,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, Digest, Hasher, Pack, PackPlan};
use serde::Serialize;
use tempfile::NamedTempFile;

/// Files named by their digest.
const BLOBS: &str = "blobs";
/// For each plan's key, the digest of the blob that it compressed to.
const PACKS: &str = "packs";
/// Empty files, each named for a check that has held and is slow to repeat.
const FACTS: &str = "facts";
/// Unfinished files, and the locks that keep two processes from making the same one.
const PARTIAL: &str = "partial";

pub struct Store {
    root: PathBuf,
    /// Shared while the store is in use, exclusive while it is pruned.
    lock: File,
    sound: Mutex<HashMap<Digest, u64>>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pruned {
    pub removed_files: u64,
    pub removed_bytes: u64,
    pub kept_bytes: u64,
}

impl Store {
    pub fn default_root() -> Result<PathBuf> {
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.filter(|path| path.is_absolute());
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        Ok(cache
            .context("there is no home directory for the store; set XDG_CACHE_HOME")?
            .join("kbundle"))
    }

    pub fn open(root: &Path) -> Result<Self> {
        let open = || -> io::Result<File> {
            for directory in [BLOBS, PACKS, FACTS, PARTIAL] {
                fs::create_dir_all(root.join(directory))?;
            }
            let lock = lock_file(&root.join("lock"))?;
            lock.lock_shared()?;
            Ok(lock)
        };
        let lock = open().with_context(|| {
            format!(
                "can't use the store {} (XDG_CACHE_HOME moves it)",
                root.display()
            )
        })?;
        Ok(Self {
            root: std::path::absolute(root)?,
            lock,
            sound: Mutex::default(),
        })
    }

    pub fn path(&self, digest: Digest) -> PathBuf {
        self.root.join(BLOBS).join(digest.hex())
    }

    /// The blob with this digest, if the store has it undamaged. A damaged one is replaced when
    /// the blob is next added.
    pub fn find(&self, digest: Digest) -> Option<Blob> {
        if let Some(&size) = self.sound().get(&digest) {
            return Some(Blob { digest, size });
        }
        let file = File::open(self.path(digest)).ok()?;
        let blob = Blob::of_reader(&file)
            .ok()
            .filter(|blob| blob.digest == digest)?;
        mark_used(&file);
        self.sound().insert(digest, blob.size);
        Some(blob)
    }

    pub fn has(&self, blob: Blob) -> bool {
        self.find(blob.digest) == Some(blob)
    }

    /// Opens a blob that was found or added.
    pub fn reader(&self, digest: Digest) -> io::Result<File> {
        File::open(self.path(digest))
    }

    pub fn add(&self, reader: impl Read) -> Result<Blob> {
        let mut file = Hasher::new(self.temporary()?);
        io::copy(&mut BufReader::with_capacity(1 << 18, reader), &mut file)?;
        let (blob, file) = file.finish();
        self.keep(file, blob)?;
        Ok(blob)
    }

    pub fn temporary(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.root.join(PARTIAL))
    }

    /// Takes in a file whose content the caller has hashed.
    pub fn keep(&self, file: NamedTempFile, blob: Blob) -> io::Result<()> {
        self.adopt(&file.into_temp_path().keep()?, blob)
    }

    pub fn adopt(&self, path: &Path, blob: Blob) -> io::Result<()> {
        fs::rename(path, self.path(blob.digest))?;
        self.sound().insert(blob.digest, blob.size);
        Ok(())
    }

    /// Waits until no other thread or process is making `key`, and keeps them out meanwhile.
    pub fn claim(&self, key: Digest) -> io::Result<Claim> {
        let partial = self.root.join(PARTIAL).join(key.hex());
        let lock = lock_file(&partial.with_extension("lock"))?;
        lock.lock()?;
        Ok(Claim {
            partial,
            _lock: lock,
        })
    }

    pub fn find_pack(&self, plan: &PackPlan) -> Option<Pack> {
        let pointer = File::open(self.root.join(PACKS).join(plan.key().hex())).ok()?;
        let digest = io::read_to_string(&pointer).ok()?.parse().ok()?;
        let compressed = self.find(digest)?;
        let mut label = plan.label();
        self.reader(digest).ok()?.read_exact(&mut label).ok()?;
        mark_used(&pointer);
        (label == plan.label()).then(|| plan.pack(compressed))
    }

    pub fn keep_pack(&self, plan: &PackPlan, pack: &Pack, file: NamedTempFile) -> io::Result<()> {
        self.keep(file, pack.compressed)?;
        let pointer = self.temporary()?;
        fs::write(&pointer, pack.compressed.digest.to_string())?;
        pointer.persist(self.root.join(PACKS).join(plan.key().hex()))?;
        Ok(())
    }

    /// A directory with room for large files. If the process is killed, pruning removes it.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        tempfile::tempdir_in(self.root.join(PARTIAL))
            .with_context(|| format!("writing in {}", self.root.display()))
    }

    pub fn mark_verified(&self, fact: Digest) -> io::Result<()> {
        File::create(self.root.join(FACTS).join(fact.hex())).map(drop)
    }

    pub fn is_verified(&self, fact: Digest) -> bool {
        let file = File::open(self.root.join(FACTS).join(fact.hex()));
        file.inspect(mark_used).is_ok()
    }

    /// Removes what no build has used for `unused_for`, except the blobs in `keep`.
    pub fn prune(self, unused_for: Duration, keep: &HashSet<Digest>) -> Result<Pruned> {
        self.lock.unlock()?;
        ensure!(
            self.lock.try_lock().is_ok(),
            "another kbundle is using the store {}; prune it when that has finished",
            self.root.display(),
        );
        let mut pruned = Pruned::default();
        for directory in [BLOBS, PACKS, FACTS, PARTIAL] {
            for entry in fs::read_dir(self.root.join(directory))? {
                let entry = entry?;
                let metadata = entry.metadata()?;
                let digest = Digest::from_hex(&entry.file_name().to_string_lossy());
                let is_wanted = metadata.modified()?.elapsed().unwrap_or_default() < unused_for
                    || digest.is_ok_and(|digest| keep.contains(&digest));
                if is_wanted && directory != PARTIAL {
                    pruned.kept_bytes += metadata.len();
                    continue;
                }
                let path = entry.path();
                let remove = if metadata.is_dir() {
                    fs::remove_dir_all
                } else {
                    fs::remove_file
                };
                remove(&path).with_context(|| format!("removing {}", path.display()))?;
                pruned.removed_files += u64::from(metadata.len() > 0);
                pruned.removed_bytes += metadata.len();
            }
        }
        Ok(pruned)
    }

    fn sound(&self) -> MutexGuard<'_, HashMap<Digest, u64>> {
        self.sound.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The sole right to make one entry.
pub struct Claim {
    /// Where a download may collect, and be resumed by a later process.
    pub partial: PathBuf,
    _lock: File,
}

fn lock_file(path: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .append(true)
        .read(true)
        .open(path)
}

fn mark_used(file: &File) {
    // At worst the entry is pruned early.
    let _ = file.set_modified(SystemTime::now());
}
