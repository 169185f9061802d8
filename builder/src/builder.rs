//! What locking and building work with.

use anyhow::Result;
use rayon::prelude::*;

use crate::{net::Network, progress::Observer, store::Store};

/// What locking and building work with.
pub struct Builder<'a> {
    pub store: &'a Store,
    pub network: &'a Network<'a>,
    pub observer: &'a dyn Observer,
}

/// Runs jobs that mostly wait for the network, six at a time, and stops at a failure.
pub fn concurrently<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(6).build()?;
    pool.install(|| items.par_iter().with_max_len(1).map(&work).collect())
}
