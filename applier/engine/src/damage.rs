//! Has hosts hash again what they hold.

use std::time::Duration;

use anyhow::Result;
use kbundle_bundles::Blob;
use kbundle_protocol::{Damage, Generation, Rehash};

use crate::access::Agent;

/// Network add-ons overwrite CNI plugins with their own, so `plugins` is for the default pod network only.
pub async fn find(
    agent: &Agent,
    generation: Generation,
    plugins: bool,
    blobs: Vec<Blob>,
) -> Result<Damage> {
    let megabytes = blobs.iter().map(|blob| blob.size).sum::<u64>() >> 20;
    let call = Rehash {
        generation,
        plugins,
        blobs,
    };
    agent
        .send(call, &[], Duration::from_secs(180 + megabytes))
        .await
}

/// The images cannot be listed then.
pub fn includes_ctr(damage: &Damage) -> bool {
    damage.files.iter().any(|path| path.ends_with("bin/ctr"))
}

/// What mending it takes, line by line.
pub fn remedies(damage: &Damage) -> Vec<String> {
    let files = damage
        .files
        .iter()
        .map(|path| format!("replace {}", path.display()));
    let units = damage
        .units
        .iter()
        .map(|unit| format!("restart {unit}, which runs a damaged program"));
    files.chain(units).collect()
}
