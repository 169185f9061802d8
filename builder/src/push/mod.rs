//! Copies a bundle's images and charts into a site's registry.

mod charts;
mod images;

pub use charts::{PushedChart, push_charts};
pub use images::{Pushed, push};
