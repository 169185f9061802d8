//! What a reader accepts. These bound its memory and time, and lie well above real use.

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The index, and the list of contents.
pub const LISTING: u64 = 64 * MIB;
/// An image's index, manifest or config.
pub const DOCUMENT: u64 = 8 * MIB;
/// All of those, counted once for each image that has them, since each is parsed that often.
pub const DOCUMENTS: u64 = 2 * GIB;
/// One file or layer.
pub const BLOB: u64 = 256 * GIB;
/// What one pack decodes to.
pub const PACK: u64 = 512 * MIB;
/// One pack as stored: incompressible data grows a little.
pub const COMPRESSED_PACK: u64 = PACK + 8 * MIB;
/// The zstd window, as a power of two. It is most of the memory that decoding takes.
pub const WINDOW_LOG: u32 = 28;
/// The files that a bundle may be split into.
pub const PARTS: u64 = 999;

/// What packs of this total size may decode to.
pub fn expansion(compressed: u64) -> u64 {
    compressed.saturating_mul(200).saturating_add(4 * GIB)
}

/// A chart, a file of manifests or values, or a hook.
pub const TEXT: u64 = 16 << 20;

/// What a patch decodes to, and what it reads of its base. Decoding holds both in memory.
pub const PATCH: u64 = 144 * MIB;
