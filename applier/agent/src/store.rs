//! The host's content-addressed store. A blob gets its name only after its hash has held.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Blob, Digest, Hasher, Pack, Segment};

use crate::files;

const BUFFER: usize = 1 << 18;

pub struct Store {
    /// Named for the layout's version.
    root: PathBuf,
}

impl Store {
    pub fn at(directory: PathBuf) -> Self {
        Self {
            root: directory.join("store-v1"),
        }
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.root.join("blobs").join(digest.hex())
    }

    pub fn image_list(&self) -> PathBuf {
        self.root.join("images.json")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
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

    pub fn keep_contents(&self, bundle: Digest, contents: &[u8]) -> Result<()> {
        ensure!(
            Digest::of(contents) == bundle,
            "the list of contents arrived damaged, and was discarded"
        );
        self.create()?;
        files::write(&self.contents_file(bundle), contents, 0o600)
    }

    /// A pack, or a blob that spans packs, while it arrives.
    fn partial(&self, digest: Digest) -> PathBuf {
        self.root.join("incoming").join(digest.hex())
    }

    /// The blobs that are not here, each with the bytes that have arrived.
    pub fn missing(&self, blobs: &[Blob]) -> BTreeMap<Digest, u64> {
        let lacking = blobs
            .iter()
            .filter(|blob| length(&self.blob(blob.digest)) != Some(blob.size));
        // A partial blob of full length was cut off before its check, so it is sent again.
        let arrived =
            |blob: &Blob| length(&self.partial(blob.digest)).filter(|&held| held < blob.size);
        lacking
            .map(|blob| (blob.digest, arrived(blob).unwrap_or(0)))
            .collect()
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

    pub fn open_pack(&self, pack: Blob) -> Result<u64> {
        self.create()?;
        Ok(length(&self.partial(pack.digest))
            .filter(|&held| held <= pack.size)
            .unwrap_or(0))
    }

    pub fn write_pack(&self, pack: Blob, offset: u64, bytes: &[u8]) -> Result<()> {
        ensure!(
            offset + bytes.len() as u64 <= pack.size,
            "more was sent than the pack holds"
        );
        let path = self.partial(pack.digest);
        let written = continue_at(&path, offset).and_then(|mut file| file.write_all(bytes));
        written.with_context(|| format!("writing to {}", self.root.display()))
    }

    pub fn unpack(&self, pack: &Pack, wanted: &[Digest]) -> Result<()> {
        let path = self.partial(pack.compressed.digest);
        let received = Blob::of_reader(File::open(&path)?)?;
        if received != pack.compressed {
            files::remove(&path)?;
            bail!(
                "it arrived damaged, as {}, and was discarded",
                received.digest
            );
        }
        let wanted: BTreeSet<_> = wanted.iter().collect();
        let compressed = BufReader::with_capacity(BUFFER, File::open(&path)?);
        pack.decode(compressed, |segment, bytes| {
            match wanted.contains(&segment.blob.digest) {
                true => self.take(segment, bytes),
                false => io::copy(bytes, &mut io::sink()).map(drop),
            }
        })
        .with_context(|| format!("unpacking into {}", self.root.display()))?;
        files::sync(&self.root.join("blobs"))?;
        files::remove(&path)
    }

    fn take(&self, segment: &Segment, bytes: &mut dyn Read) -> io::Result<()> {
        let Segment {
            blob,
            offset,
            length,
        } = *segment;
        let path = self.partial(blob.digest);
        let mut writer = BufWriter::with_capacity(BUFFER, Hasher::new(continue_at(&path, offset)?));
        io::copy(bytes, &mut writer)?;
        let (written, file) = writer.into_inner()?.finish();
        file.sync_all()?;
        if offset + length < blob.size {
            return Ok(());
        }
        let found = if offset == 0 {
            written
        } else {
            Blob::of_reader(File::open(&path)?)?
        };
        if found != blob {
            fs::remove_file(&path)?;
            let problem = format!(
                "expected {}, found {}: discarded",
                blob.digest, found.digest
            );
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        fs::rename(path, self.blob(blob.digest))
    }

    /// Copies a blob out, checking it again: it may have lain here for years.
    /// A damaged one is removed, so that the next run delivers it afresh.
    pub fn copy_out(&self, blob: Blob, to: impl Write) -> io::Result<()> {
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
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok(())
    }
}

fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|found| found.len())
}

fn continue_at(path: &Path, offset: u64) -> io::Result<File> {
    let file = File::options().create(true).append(true).open(path)?;
    if file.metadata()?.len() < offset {
        return Err(io::Error::other("the bytes before these are missing"));
    }
    file.set_len(offset)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTENT: &[u8] = b"one blob that spans two packs";

    fn pack_of(blob: Blob, offset: usize, bytes: &[u8]) -> (Pack, Vec<u8>) {
        let compressed = zstd::encode_all(bytes, 1).unwrap();
        let segment = Segment {
            blob,
            offset: offset as u64,
            length: bytes.len() as u64,
        };
        (
            Pack {
                compressed: Blob::of(&compressed),
                segments: vec![segment],
            },
            compressed,
        )
    }

    fn deliver(store: &Store, (pack, bytes): &(Pack, Vec<u8>)) -> Result<()> {
        let held = store.open_pack(pack.compressed)?;
        store.write_pack(pack.compressed, held, &bytes[held as usize..])?;
        store.unpack(pack, &[pack.segments[0].blob.digest])
    }

    fn store() -> (tempfile::TempDir, Store) {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::at(directory.path().to_owned());
        (directory, store)
    }

    #[test]
    fn a_blob_arrives_across_packs_and_cut_transfers() {
        let (_directory, store) = store();
        let blob = Blob::of(CONTENT);
        deliver(&store, &pack_of(blob, 0, &CONTENT[..10])).unwrap();
        assert_eq!(store.missing(&[blob]), [(blob.digest, 10)].into());

        let second = pack_of(blob, 10, &CONTENT[10..]);
        store
            .write_pack(second.0.compressed, 0, &second.1[..7])
            .unwrap();
        assert_eq!(store.open_pack(second.0.compressed).unwrap(), 7);
        deliver(&store, &second).unwrap();
        assert!(store.missing(&[blob]).is_empty());
        assert_eq!(fs::read(store.blob(blob.digest)).unwrap(), CONTENT);
    }

    #[test]
    fn a_pack_damaged_on_the_way_is_discarded() {
        let (_directory, store) = store();
        let blob = Blob::of(CONTENT);
        let mut pack = pack_of(blob, 0, CONTENT);
        pack.1[12] ^= 1;
        assert!(
            deliver(&store, &pack)
                .unwrap_err()
                .to_string()
                .contains("arrived damaged")
        );
        assert_eq!(store.open_pack(pack.0.compressed).unwrap(), 0);
        assert_eq!(store.missing(&[blob]), [(blob.digest, 0)].into());
    }

    #[test]
    fn a_sound_pack_with_other_content_gives_no_blob() {
        let (_directory, store) = store();
        let blob = Blob::of(CONTENT);
        let error = deliver(&store, &pack_of(blob, 0, &CONTENT.to_ascii_uppercase())).unwrap_err();
        assert!(format!("{error:#}").contains(&blob.digest.to_string()));
        assert_eq!(store.missing(&[blob]), [(blob.digest, 0)].into());
    }

    #[test]
    fn a_blob_that_rotted_in_the_store_is_caught_and_wanted_again() {
        let (_directory, store) = store();
        let blob = Blob::of(CONTENT);
        deliver(&store, &pack_of(blob, 0, CONTENT)).unwrap();
        fs::write(store.blob(blob.digest), CONTENT.to_ascii_uppercase()).unwrap();
        assert!(store.copy_out(blob, io::sink()).is_err());
        assert_eq!(store.missing(&[blob]).len(), 1);
    }
}
