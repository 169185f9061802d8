//! Writing a bundle from finished packs.

use std::io::{self, BufReader, Read, Write};

use super::{framing, reader::parse_contents, to_json};
use crate::{Blob, Digest, Hasher, Index, Level, Lock, Pack, limits};

/// Writes a bundle, reading each pack's compressed bytes from `open`, and returns its ID.
/// Refuses to write what a reader would refuse.
pub fn write_bundle<R: Read>(
    lock: &Lock,
    level: Level,
    base: Option<Digest>,
    packs: Vec<Pack>,
    open: impl Fn(&Pack) -> io::Result<R>,
    output: &mut impl Write,
) -> io::Result<Digest> {
    let contents = to_json(lock);
    parse_contents(&contents).map_err(io::Error::other)?;
    let index = Index {
        contents: Blob::of(&contents),
        level,
        base,
        packs,
    };
    index.check(lock).map_err(io::Error::other)?;
    let index_json = to_json(&index);
    if index_json.len().max(contents.len()) as u64 > limits::LISTING {
        return Err(io::Error::other(
            "the list of contents is over the limit of 64 MiB; divide the images among bundles",
        ));
    }

    let index_name = framing::index_name(Digest::of(&index_json));
    output.write_all(&framing::entry(&index_name, &index_json))?;
    output.write_all(&framing::entry(framing::CONTENTS, &contents))?;
    for pack in &index.packs {
        let expected = pack.compressed;
        output.write_all(&framing::header(&framing::pack_name(pack), expected.size))?;
        let mut copied = Hasher::new(&mut *output);
        io::copy(
            &mut BufReader::with_capacity(1 << 18, open(pack)?),
            &mut copied,
        )?;
        let (found, _) = copied.finish();
        if found != expected {
            let problem =
                format!("a pack changed while in use: expected {expected}, found {found}");
            return Err(io::Error::other(problem));
        }
        output.write_all(framing::padding(expected.size))?;
    }
    output.write_all(&framing::TRAILER)?;
    Ok(index.contents.digest)
}
