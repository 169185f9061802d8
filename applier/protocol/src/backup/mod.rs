//! Backups: their format, what goes into them, and how a control plane names those that it keeps.

mod archive;
mod files;
mod stored;

pub use archive::{Contents, PKI, Saved, Writer};
pub use files::NeededFiles;
pub use stored::{BackupReason, Name, NewBackup, StoredBackup, stamp, unstamp};
