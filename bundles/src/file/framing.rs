//! The tar around the entries. Each header follows from a name and a size, so a reader
//! compares headers and never interprets them.

use crate::{Blob, Digest, Pack};

pub const BLOCK: u64 = 512;
pub const VERSION: u32 = 1;
pub const CONTENTS: &str = "contents.json";
pub const TRAILER: [u8; 1024] = [0; 1024];

pub fn index_name(digest: Digest) -> String {
    format!("index-v{VERSION}-{}.json", digest.hex())
}

pub fn pack_name(pack: &Pack) -> String {
    format!("packs/{}.zst", pack.compressed.digest.hex())
}

/// `name` is one of the above, and `size` within the limits, so both fit their fields.
pub fn header(name: &str, size: u64) -> [u8; 512] {
    let mut block = [0; 512];
    let mut put =
        |at: usize, text: &str| block[at..][..text.len()].copy_from_slice(text.as_bytes());
    put(0, name);
    put(100, "0000644");
    put(108, "0000000");
    put(116, "0000000");
    put(124, &format!("{size:011o}"));
    put(136, "00000000000");
    put(148, "        0");
    put(257, "ustar\x0000");
    let sum: u32 = block.iter().copied().map(u32::from).sum();
    block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    block
}

/// The zeros that follow an entry of this size.
pub fn padding(size: u64) -> &'static [u8] {
    &TRAILER[..(size.wrapping_neg() % BLOCK) as usize]
}

/// The bytes that an entry of this size takes, with its header.
pub fn span(size: u64) -> u64 {
    BLOCK + size.next_multiple_of(BLOCK)
}

/// A whole entry.
pub fn entry(name: &str, bytes: &[u8]) -> Vec<u8> {
    let size = bytes.len() as u64;
    [&header(name, size), bytes, padding(size)].concat()
}

/// What a file's first block claims.
pub enum First {
    Index(Blob),
    OtherVersion(u32),
    Damaged,
    Foreign,
}

pub fn first(block: &[u8]) -> First {
    let found = tar::Header::from_byte_slice(block);
    let name = block[..100]
        .split(|&byte| byte == 0)
        .next()
        .unwrap_or_default();
    let Some(rest) = name.strip_prefix(b"index-v") else {
        return First::Foreign;
    };
    let claim = || {
        let mut summed = found.clone();
        summed.set_cksum();
        (summed.cksum().ok()? == found.cksum().ok()?).then_some(())?;
        let (version, rest) = str::from_utf8(rest).ok()?.split_once('-')?;
        let version = version.parse().ok()?;
        if version != VERSION {
            return Some(First::OtherVersion(version));
        }
        let digest = Digest::from_hex(rest.strip_suffix(".json")?).ok()?;
        let size = found.entry_size().ok().filter(|size| *size < 1 << 33)?;
        (header(&index_name(digest), size) == block).then_some(First::Index(Blob { digest, size }))
    };
    claim().unwrap_or(First::Damaged)
}
