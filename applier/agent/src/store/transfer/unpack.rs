//! Decodes a pack into the store in one pass. A blob gets its name only once its hash has held and it is on disk.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufReader, Read, Sink, Write},
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, bail};
use kbundle_bundles::{Blob, Digest, Hasher, Pack, Segment};
use kbundle_protocol::{AgentError, ErrorKind};

use super::arrival::Arrival;
use crate::{
    host::files,
    store::blobs::{self, Store},
};

const BUFFER: usize = 1 << 18;
/// Written files that may wait for the disk while decoding goes on.
const UNSYNCED: usize = 64;

#[derive(Default)]
pub struct Unpacker {
    /// A blob that goes on in the next pack, with its length and hash so far.
    unfinished: Option<(Blob, u64, Hasher<Sink>)>,
    /// The blob whose hash did not hold.
    spoiled: Option<Blob>,
}

impl Unpacker {
    pub fn unpack(
        &mut self,
        store: &Store,
        arrival: &Arrival,
        pack: &Pack,
        wanted: &[Digest],
    ) -> Result<()> {
        let mut wanted: BTreeSet<_> = crate::trees::tree(wanted.iter().copied());
        let blobs: Vec<_> = pack.segments.iter().map(|segment| segment.blob).collect();
        let missing = store.missing(&blobs);
        wanted.retain(|&digest| missing.contains_key(&digest) || store.has_rotted(digest));

        let mut compressed = Hasher::new(arrival.reader());
        let decoded = self.decode(store, pack, &wanted, &mut compressed);
        let spoiled = self.spoiled.take();
        let place = || format!("unpacking into {}", store.root().display());
        if decoded
            .as_ref()
            .is_err_and(|error| error.raw_os_error().is_some())
        {
            return decoded.with_context(place);
        }
        // Whatever else went wrong, a damaged pack is the cause to name.
        io::copy(&mut compressed, &mut io::sink())?;
        let (received, _) = compressed.finish();
        if received != pack.compressed {
            self.unfinished = None;
            for segment in pack
                .segments
                .iter()
                .filter(|segment| wanted.contains(&segment.blob.digest))
            {
                take_back(store, segment).with_context(place)?;
            }
            arrival.remove(false)?;
            bail!(AgentError::new(
                ErrorKind::Corrupt,
                format!(
                    "it arrived damaged, as {}, and was discarded",
                    received.digest
                )
            ));
        }
        if let Some(blob) = spoiled {
            files::remove(&store.partial(blob.digest))?;
        }
        if let (Err(_), Some(reference)) = (&decoded, &pack.reference) {
            store.check(reference.blob).with_context(place)?;
        }
        decoded.with_context(place)
    }

    fn decode(
        &mut self,
        store: &Store,
        pack: &Pack,
        wanted: &BTreeSet<Digest>,
        compressed: impl Read,
    ) -> io::Result<()> {
        let prefix = match &pack.reference {
            None => Vec::new(),
            Some(it) => it.prefix(File::open(store.blob(it.blob.digest))?, pack.filtered)?,
        };
        let (written, unsynced) = mpsc::sync_channel::<(File, Segment)>(UNSYNCED);
        let mut buffer = vec![0; BUFFER];
        thread::scope(|scope| {
            let namer = scope.spawn(move || {
                unsynced.into_iter().try_for_each(|(file, segment)| {
                    file.sync_data()?;
                    match segment.is_last() {
                        true => store.admit(segment.blob.digest, &file),
                        false => Ok(()),
                    }
                })
            });
            let stopped = || io::Error::other("writing stopped");
            let decoded = pack.decode(compressed, &prefix, |segment, bytes| {
                if wanted.contains(&segment.blob.digest) {
                    let file = self.take(store, segment, bytes, &mut buffer)?;
                    written.send((file, *segment)).map_err(|_| stopped())?;
                }
                Ok(())
            });
            drop(written);
            namer.join().map_err(|_| stopped())?.and(decoded)
        })
    }

    /// Fails if the segment is its blob's last, and the hash does not hold.
    fn take(
        &mut self,
        store: &Store,
        segment: &Segment,
        bytes: &mut dyn Read,
        buffer: &mut [u8],
    ) -> io::Result<File> {
        let Segment {
            blob,
            offset,
            length,
        } = *segment;
        let mut file = File::options()
            .create(true)
            .read(true)
            .append(true)
            .open(store.partial(blob.digest))?;
        match file.metadata()?.len() {
            held if held < offset => {
                return Err(io::Error::other("the bytes before these are missing"));
            }
            held if held > offset => file.set_len(offset)?,
            _ => {}
        }
        let mut hasher = match self.unfinished.take() {
            Some((unfinished, end, hasher)) if (unfinished, end) == (blob, offset) => hasher,
            _ => {
                let mut hasher = Hasher::new(io::sink());
                if offset > 0 {
                    io::copy(&mut BufReader::with_capacity(BUFFER, &file), &mut hasher)?;
                }
                hasher
            }
        };
        while let count @ 1.. = bytes.read(buffer)? {
            hasher.write_all(&buffer[..count])?;
            file.write_all(&buffer[..count])?;
        }
        if !segment.is_last() {
            self.unfinished = Some((blob, offset + length, hasher));
            return Ok(file);
        }
        let (found, _) = hasher.finish();
        if found != blob {
            self.spoiled = Some(blob);
            return Err(io::Error::other(AgentError::new(
                ErrorKind::Corrupt,
                format!(
                    "expected {}, found {}: discarded",
                    blob.digest, found.digest
                ),
            )));
        }
        Ok(file)
    }
}

/// Undoes what a damaged pack wrote, and keeps what sound ones gave of the same blob.
fn take_back(store: &Store, segment: &Segment) -> io::Result<()> {
    let path = store.partial(segment.blob.digest);
    match blobs::length(&path) {
        Some(_) if segment.offset == 0 => fs::remove_file(path),
        Some(held) if held > segment.offset => File::options()
            .write(true)
            .open(path)?
            .set_len(segment.offset),
        _ => Ok(()),
    }
}
