//! What an add-on will do in a cluster: its objects, and the images that those need.
//!
//! The builder asks in order to make a bundle complete, and `apply` asks again with the site's values.

mod built_in;
mod facts;
pub mod helm;
mod images;
mod mentions;
mod objects;
pub mod operators;
#[cfg(test)]
mod tests;

pub use facts::ClusterFacts;
pub use images::{Found, Pull, answers, names_image};
pub use mentions::is_bare;
pub use objects::{Document, ObjectName, apis, documents};
