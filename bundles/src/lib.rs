//! The `.kb` format: digests, the lock, and writing, reading and verifying bundles.
//!
//! Without features this is what a host needs: the types and [`Pack::decode`].
//! The `operator` feature adds everything that handles bundle files.

mod artifact;
mod audience;
mod digest;
mod extras;
#[cfg(feature = "operator")]
mod file;
mod index;
pub mod limits;
mod lock;
pub mod names;
#[cfg(feature = "operator")]
pub mod oci;
mod pack;
mod platform;
#[cfg(feature = "operator")]
pub mod published;
mod text;

pub use artifact::{Artifact, InvalidLock};
pub use audience::Audience;
pub use digest::{Blob, Digest, Hasher};
pub use extras::*;
#[cfg(feature = "operator")]
pub use file::*;
pub use index::{Index, Level};
pub use lock::{Binary, Descriptor, Image, InstalledFile, Layer, Lock, Purpose};
pub use pack::{Pack, Reference, Segment};
pub use platform::Platform;
pub use text::printable;
