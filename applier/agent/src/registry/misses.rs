//! The record of the images that containerd asked for, and that the node's registry did not have.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use kbundle_bundles::{Digest, names};
use kbundle_protocol::Stored;
use serde::{Deserialize, Serialize};

use crate::{host::files, install::images, store::Store};

const MOST: usize = 500;
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// A pod that keeps asking does not cost a write each time.
const RENEWED_AFTER: Duration = Duration::from_secs(3600);

/// When each name was last asked for.
#[derive(Default, Serialize, Deserialize)]
struct Misses(BTreeMap<String, SystemTime>);

impl Stored for Misses {
    const FORMAT: u32 = 1;
}

fn age(time: &SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

fn read(store: &Store) -> Result<Misses> {
    let mut misses: Misses = files::read_unless_damaged(&store.misses())?.unwrap_or_default();
    misses.0.retain(|_, time| age(time) < KEPT_FOR);
    Ok(misses)
}

/// Anyone on the host can ask, and the names end up in a manifest.
pub fn is_an_image(name: &str) -> bool {
    match (name.split_once('@'), name.rsplit_once(':')) {
        (Some((repository, digest)), _) => {
            names::REPOSITORY.check(repository).is_ok() && digest.parse::<Digest>().is_ok()
        }
        (_, Some((repository, tag))) => names::REPOSITORY
            .check(repository)
            .and(names::TAG.check(tag))
            .is_ok(),
        _ => false,
    }
}

pub fn note(store: &Store, name: &str) -> Result<()> {
    static WRITER: Mutex<()> = Mutex::new(());
    let _alone = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
    let mut misses = read(store)?;
    if !is_an_image(name)
        || misses
            .0
            .get(name)
            .is_some_and(|time| age(time) < RENEWED_AFTER)
    {
        return Ok(());
    }
    let oldest = misses
        .0
        .iter()
        .min_by_key(|(_, time)| **time)
        .map(|(name, _)| name.clone());
    if let Some(oldest) = oldest.filter(|_| misses.0.len() >= MOST) {
        misses.0.remove(&oldest);
    }
    misses.0.insert(name.to_owned(), SystemTime::now());
    files::write_versioned(&store.misses(), &misses)
}

/// Those that containerd has not got since, from anywhere.
pub fn unfound(store: &Store, socket: &Path) -> Result<Vec<String>> {
    let mut names = Vec::from_iter(read(store)?.0.into_keys());
    if !names.is_empty() {
        let found = images::names(socket, std::iter::empty())?;
        names.retain(|name| !found.contains(name));
    }
    Ok(names)
}
