//! Decoding a bundle with every digest checked.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Write},
    path::PathBuf,
};

use super::{Bundle, Error, Problem, for_each_window};
use crate::{Artifact, Blob, Digest, Hasher, Image, Pack};

impl Bundle {
    /// Checks every pack, every blob, and each image's chain from upstream's digest to its layers.
    /// Of a patch, it can check only the pack. `progress` hears of compressed bytes as they are read.
    pub fn verify(&self, progress: impl Fn(u64) + Sync) -> Result<(), Error> {
        for patch in self.packs().iter().filter(|it| it.reference.is_some()) {
            self.check_pack(patch)?;
            progress(patch.compressed.size);
        }
        self.unpack(|_| true, |_| Ok(io::sink()), |_, _| Ok(()), progress)
    }

    /// Decodes the wanted blobs of those that it [carries](Self::carried), in parallel, each into a writer from `create`.
    /// `keep` gets the writer back once the blob has passed the checks of [`Bundle::verify`].
    pub fn unpack<W: Write>(
        &self,
        wanted: impl Fn(&Blob) -> bool + Sync,
        create: impl Fn(&Blob) -> io::Result<W> + Sync,
        keep: impl Fn(&Blob, W) -> io::Result<()> + Sync,
        progress: impl Fn(u64) + Sync,
    ) -> Result<(), Error> {
        self.unpack_onto(|_| None, wanted, create, keep, progress)
    }

    /// Like [`Self::unpack`], and also applies each patch for whose base `find` has a file.
    pub fn unpack_onto<W: Write>(
        &self,
        find: impl Fn(Blob) -> Option<PathBuf> + Sync,
        wanted: impl Fn(&Blob) -> bool + Sync,
        create: impl Fn(&Blob) -> io::Result<W> + Sync,
        keep: impl Fn(&Blob, W) -> io::Result<()> + Sync,
        progress: impl Fn(u64) + Sync,
    ) -> Result<(), Error> {
        let mut documents = HashMap::<_, Vec<_>>::new();
        for image in &self.lock().images {
            for document in image.documents() {
                documents.entry(document.digest).or_default().push(image);
            }
        }
        let unpacker = Unpacker {
            bundle: self,
            documents,
            wanted: &wanted,
            create: &create,
            keep: &keep,
            progress: &progress,
        };
        // A blob is hashed in order, so the packs that it spans form one job.
        let runs: Vec<_> = (self.packs().chunk_by(|_, next| next.segments[0].offset > 0))
            .filter(|run| {
                run.iter()
                    .flat_map(|pack| &pack.segments)
                    .any(|it| wanted(&it.blob))
            })
            .collect();
        for_each_window(&runs, |run| {
            let mut open = None;
            for pack in *run {
                let prefix = match &pack.reference {
                    None => Vec::new(),
                    Some(reference) => {
                        let Some(base) = find(reference.blob) else {
                            return Ok(());
                        };
                        File::open(&base)
                            .and_then(|file| reference.prefix(file, pack.filtered))
                            .map_err(|error| Problem::Io(error).at(&base))?
                    }
                };
                unpacker.pack(pack, &prefix, &mut open)?;
            }
            Ok(())
        })
    }
}

struct Unpacker<'a, W> {
    bundle: &'a Bundle,
    /// The images that each index, manifest or config belongs to.
    documents: HashMap<Digest, Vec<&'a Image>>,
    wanted: &'a (dyn Fn(&Blob) -> bool + Sync),
    create: &'a (dyn Fn(&Blob) -> io::Result<W> + Sync),
    keep: &'a (dyn Fn(&Blob, W) -> io::Result<()> + Sync),
    progress: &'a (dyn Fn(u64) + Sync),
}

/// A blob on its way out.
struct Destination<W> {
    writer: W,
    document: Option<Vec<u8>>,
}

impl<W: Write> Write for Destination<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write_all(bytes).map_err(output_error)?;
        if let Some(document) = &mut self.document {
            document.extend(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// Marks a failure as the destination's, so that it is not blamed on the bundle.
fn output_error(error: io::Error) -> io::Error {
    let error = io::Error::new(error.kind(), format!("unpacking it: {error}"));
    io::Error::other(Problem::Io(error))
}

impl<W: Write> Unpacker<'_, W> {
    fn pack(
        &self,
        pack: &Pack,
        prefix: &[u8],
        open: &mut Option<Hasher<Destination<W>>>,
    ) -> Result<(), Error> {
        let bundle = self.bundle;
        let mut compressed = Hasher::new(Counted(bundle.pack_reader(pack, 0)?, self.progress));
        let decoded = pack.decode(&mut compressed, prefix, |segment, bytes| {
            let blob = &segment.blob;
            if segment.offset == 0 && (self.wanted)(blob) {
                *open = Some(Hasher::new(Destination {
                    writer: (self.create)(blob).map_err(output_error)?,
                    document: self.documents.contains_key(&blob.digest).then(Vec::new),
                }));
            }
            if let Some(hasher) = open {
                io::copy(&mut BufReader::with_capacity(1 << 17, bytes), hasher)?;
            }
            match open.take_if(|_| segment.is_last()) {
                Some(hasher) => self.finish(blob, hasher),
                None => Ok(()),
            }
        });
        let Err(error) = decoded else {
            return bundle.compare_pack(pack, compressed.finish().0);
        };
        let problem = match error.downcast::<Problem>() {
            Ok(problem) => problem,
            Err(error) => {
                bundle.check_pack(pack)?;
                let (name, holds) = (pack.compressed.digest.short(), bundle.describe_pack(pack));
                Problem::Invalid(format!("in pack {name}, which holds {holds}: {error}"))
            }
        };
        Err(problem.at(bundle.path()))
    }

    fn finish(&self, blob: &Blob, hasher: Hasher<Destination<W>>) -> io::Result<()> {
        let (found, Destination { writer, document }) = hasher.finish();
        if found != *blob {
            return Err(io::Error::other(format!("expected {blob}, found {found}")));
        }
        if let Some(document) = document {
            for image in &self.documents[&blob.digest] {
                image
                    .check_document(blob.digest, &document)
                    .map_err(|problem| {
                        let problem = format!("{}: {problem}", Artifact::Image(image));
                        io::Error::other(Problem::Invalid(problem))
                    })?;
            }
        }
        (self.keep)(blob, writer).map_err(output_error)
    }
}

struct Counted<'a, R>(R, &'a (dyn Fn(u64) + Sync));

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|read| self.1(*read as u64))
    }
}
