//! The connected side: resolves a manifest into a lock, fetches into a local store, packs,
//! and pushes. This is the only code that speaks to upstreams and registries.

mod build;
mod chart;
mod compression;
mod download;
mod fence;
mod fill;
mod image_names;
mod image_source;
mod local;
mod net;
mod packages;
mod pinned;
mod programs;
mod progress;
mod published;
mod push;
mod push_charts;
mod resolve;
pub mod review;
mod store;
mod tools;

use anyhow::Result;
pub use build::{BuildOptions, Built, merge};
pub use net::{Endpoint, Mirror, Network};
pub use progress::{Observer, Task};
pub use push::{Pushed, push};
pub use push_charts::{PushedChart, push_charts};
use rayon::prelude::*;
pub use resolve::{Pins, Stale, UnknownName};
pub use store::{Pruned, Store};

/// The parsers of outside text, for fuzzing.
pub mod parsers {
    pub use crate::{local::Layouts, net::url::join, programs::find_checksum};
}

/// What locking and building work with.
pub struct Builder<'a> {
    pub store: &'a Store,
    pub network: &'a Network<'a>,
    pub observer: &'a dyn Observer,
}

/// Runs jobs that mostly wait for the network, six at a time, and stops at a failure.
fn concurrently<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(6).build()?;
    pool.install(|| items.par_iter().with_max_len(1).map(&work).collect())
}
