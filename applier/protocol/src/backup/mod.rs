//! Backups: their format, what goes into them, and how a control plane names those that it keeps.

mod archive;
mod files;
mod kept;

pub use archive::{Contents, PKI, Saved, Writer};
pub use files::NeededFiles;
pub use kept::{Kept, Made, Name, Occasion, stamp, unstamp};
