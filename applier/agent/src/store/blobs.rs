//! The blobs. Each gets its name only after its hash has held.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    io::{self, BufReader, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, Digest, Hasher};
use kbundle_protocol::{AgentError, ErrorKind, Share, paths};

use crate::{
    host::{files, own_program},
    trees::tree,
};

const BUFFER: usize = 1 << 18;

pub struct Store {
    /// Named for the layout's version.
    root: PathBuf,
    /// The blobs that this process has hashed on their way in, each with the time of its last write.
    fresh: Mutex<BTreeMap<Digest, SystemTime>>,
}

impl Store {
    pub fn at(directory: PathBuf) -> Self {
        Self {
            root: directory.join(paths::STORE),
            fresh: Mutex::default(),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.root.join("blobs").join(digest.hex())
    }

    pub fn image_list(&self) -> PathBuf {
        self.root.join("images.json")
    }

    pub fn misses(&self) -> PathBuf {
        self.root.join("misses.json")
    }

    pub fn backups(&self) -> PathBuf {
        self.root.join("backups")
    }

    fn contents_file(&self, bundle: Digest) -> PathBuf {
        self.root.join("bundles").join(bundle.hex())
    }

    /// A bundle's list of contents. A damaged one counts as absent, so it is sent again.
    pub fn contents(&self, bundle: Digest) -> Result<Option<String>> {
        let bytes = files::if_present(fs::read(self.contents_file(bundle)))?;
        Ok(bytes
            .filter(|bytes| Digest::of(bytes) == bundle)
            .map(String::from_utf8)
            .transpose()?)
    }

    pub fn keep_contents(&self, bundle: Digest, share: &Share, contents: &[u8]) -> Result<()> {
        ensure!(
            Digest::of(contents) == bundle,
            AgentError::new(
                ErrorKind::Corrupt,
                "the list of contents arrived damaged, and was discarded"
            )
        );
        self.create()?;
        // This ends a delivery, so its blobs' names go to disk now, all at once.
        files::sync(&self.root.join("blobs"))?;
        let mut share = share.clone();
        for base in self
            .share(bundle)?
            .into_iter()
            .flat_map(|it| it.patch_bases)
        {
            share.patch_bases.insert(base);
        }
        files::write_versioned(&self.share_file(bundle), &share)?;
        files::write(&self.contents_file(bundle), contents, 0o600)
    }

    fn share_file(&self, bundle: Digest) -> PathBuf {
        self.contents_file(bundle).with_extension("share.json")
    }

    pub fn share(&self, bundle: Digest) -> Result<Option<Share>> {
        files::read_unless_damaged(&self.share_file(bundle))
    }

    pub fn bundles(&self) -> BTreeSet<Digest> {
        let id = |path: &PathBuf| Digest::from_hex(path.file_name()?.to_str()?).ok();
        files::entries(&self.root.join("bundles"))
            .iter()
            .filter_map(id)
            .collect()
    }

    pub fn forget(&self, bundle: Digest) -> Result<()> {
        files::remove(&self.contents_file(bundle))?;
        files::remove(&self.share_file(bundle))
    }

    /// The script that starts the agent looks here, and checks what it finds.
    pub fn keep_agent(&self) -> Result<()> {
        files::write_from(&self.root.join("agent"), own_program::open()?, 0o600)
    }

    /// A pack, or a blob that spans packs, while it arrives.
    pub fn partial(&self, digest: Digest) -> PathBuf {
        self.root.join("incoming").join(digest.hex())
    }

    /// By its size. Its hash is checked where it is used.
    pub fn has(&self, blob: Blob) -> bool {
        length(&self.blob(blob.digest)) == Some(blob.size)
    }

    /// The blobs that are not here, each with the bytes that have arrived.
    pub fn missing(&self, blobs: &[Blob]) -> BTreeMap<Digest, u64> {
        let lacking = blobs.iter().filter(|&&blob| !self.has(blob));
        // A partial blob of full length was cut off before its check, so it is sent again.
        let arrived =
            |blob: &Blob| length(&self.partial(blob.digest)).filter(|&held| held < blob.size);
        tree(lacking.map(|blob| (blob.digest, arrived(blob).unwrap_or(0))))
    }

    /// Whether a blob is here, and is unreadable or no longer what its name says.
    pub fn has_rotted(&self, digest: Digest) -> bool {
        let path = self.blob(digest);
        path.exists()
            && !File::open(path)
                .and_then(Blob::of_reader)
                .is_ok_and(|found| found.digest == digest)
    }

    pub fn create(&self) -> Result<()> {
        for directory in
            ["blobs", "bundles", "incoming", "snapshots"].map(|name| self.root.join(name))
        {
            let created = DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&directory);
            created.with_context(|| format!("creating {}", directory.display()))?;
        }
        Ok(())
    }

    /// Gives its name to a blob that has arrived in `file`, and whose hash has held.
    pub fn admit(&self, digest: Digest, file: &File) -> io::Result<()> {
        fs::rename(self.partial(digest), self.blob(digest))?;
        self.fresh().insert(digest, file.metadata()?.modified()?);
        Ok(())
    }

    fn fresh(&self) -> MutexGuard<'_, BTreeMap<Digest, SystemTime>> {
        self.fresh.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_fresh(&self, blob: Blob) -> io::Result<bool> {
        let found = self.blob(blob.digest).metadata()?;
        Ok(found.len() == blob.size && self.fresh().get(&blob.digest) == Some(&found.modified()?))
    }

    /// Like [`Self::copy_out`], for a blob that is used where it lies.
    pub fn check(&self, blob: Blob) -> io::Result<()> {
        match self.is_fresh(blob)? {
            true => Ok(()),
            false => self.copy_hashing(blob, io::sink()),
        }
    }

    /// Copies a blob out. One that did not arrive in this run is checked again: it may have lain here for years.
    pub fn copy_out(&self, blob: Blob, mut to: impl Write) -> io::Result<()> {
        match self.is_fresh(blob)? {
            true => io::copy(&mut File::open(self.blob(blob.digest))?, &mut to).map(drop),
            false => self.copy_hashing(blob, to),
        }
    }

    /// A damaged blob is removed, so that the next run delivers it afresh.
    fn copy_hashing(&self, blob: Blob, to: impl Write) -> io::Result<()> {
        let path = self.blob(blob.digest);
        let mut hasher = Hasher::new(to);
        io::copy(
            &mut BufReader::with_capacity(BUFFER, File::open(&path)?),
            &mut hasher,
        )?;
        if hasher.finish().0 != blob {
            fs::remove_file(&path)?;
            let problem = format!(
                "{} was damaged on this host and is now discarded",
                path.display()
            );
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                AgentError::new(ErrorKind::Corrupt, problem),
            ));
        }
        Ok(())
    }
}

pub fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|found| found.len())
}
