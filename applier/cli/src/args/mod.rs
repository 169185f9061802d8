//! Arguments that several commands share.

pub mod build;
pub mod bundle;
pub mod hosts;
