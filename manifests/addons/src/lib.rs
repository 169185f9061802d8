//! What an add-on will do in a cluster: its objects, and the images that those need.
//!
//! The builder asks in order to make a bundle complete, and `apply` asks again with the site's values.

mod facts;
pub mod helm;
mod images;
mod mentions;
mod objects;
#[cfg(test)]
mod tests;

pub use facts::ClusterFacts;
pub use images::{Found, Pull, names_image};
pub use mentions::is_bare;
pub use objects::{Document, ObjectName, apis, documents};
