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
    let run = || items.par_iter().with_max_len(1).map(&work).collect();
    // Jobs within a job share its threads.
    if rayon::current_thread_index().is_some() {
        return run();
    }
    rayon::ThreadPoolBuilder::new()
        .num_threads(6)
        .build()?
        .install(run)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_within_jobs_share_the_six_threads() {
        let inner = |_: &()| concurrently(&[(); 4], |()| Ok(std::thread::current().id()));
        let threads = concurrently(&[(); 20], inner).unwrap().concat();
        assert!(std::collections::HashSet::<_>::from_iter(threads).len() <= 6);
    }
}
