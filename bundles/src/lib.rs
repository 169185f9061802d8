//! The `.kb` format: digests, the lock, and writing, reading and verifying bundles.

mod digest;
mod index;
mod lock;
mod platform;

pub use digest::{Blob, Digest, Hasher};
pub use index::{Pack, Segment};
pub use lock::{Audience, Binary, Descriptor, Image, InstalledFile, Layer, Lock, Purpose};
pub use platform::Platform;
