//! What add-ons may do to objects that others have a share in.

pub mod definitions;
pub mod fields;
pub mod managers;
