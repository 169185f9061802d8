//! Bundle files: packing, writing, reading, verifying and signing.

mod error;
mod framing;
mod media;
mod output;
mod patches;
mod reader;
mod recipe;
mod signature;
mod verify;
mod writer;

pub use error::{Error, Problem};
pub use output::{Output, Written};
pub use patches::{Candidates, Patches};
pub use reader::{Bundle, parse_contents};
pub use recipe::{PackPlan, Recipe};
pub use writer::write_bundle;

/// Compact JSON, with fields in the order of their declaration.
pub(crate) fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("these types have string keys and no failing serialiser")
}

/// `path` with more added to its file name.
fn suffixed(path: &std::path::Path, suffix: &str) -> std::path::PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Runs `work` on each item, a few at a time: each may hold a zstd window, so memory would
/// otherwise grow with the number of cores.
pub fn for_each_window<T: Sync, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    use rayon::prelude::*;
    // Bridged, so that items start in their order.
    let run = || items.iter().par_bridge().try_for_each(&work);
    let threads = rayon::current_num_threads().min(6);
    match rayon::ThreadPoolBuilder::new().num_threads(threads).build() {
        Ok(pool) => pool.install(run),
        Err(_) => items.iter().try_for_each(&work),
    }
}
