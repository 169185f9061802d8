//! containerd syncs its record of an unpacked layer, but not the layer's files. After a power cut it would take empty ones for good.

use std::{collections::BTreeSet, fs::File, path::PathBuf};

use anyhow::Result;
use kbundle_bundles::Digest;
use kbundle_protocol::{HostImage, ImageSet};
use serde_json::Value;

use super::images::ask;
use crate::{
    host::{boot, files},
    store::Store,
    trees::tree,
};

/// The boot's ID, and then a line for each snapshot, parents first.
fn list(store: &Store) -> PathBuf {
    store.root().join("unsynced-layers")
}

/// Notes the snapshots that unpacking these images makes.
pub fn note(store: &Store, images: &[&HostImage]) -> Result<()> {
    let mut text = boot::id()?;
    for image in images {
        let mut config = Vec::new();
        store.copy_out(image.config, &mut config)?;
        let config: Value = serde_json::from_slice(&config)?;
        let mut chain = String::new();
        let layers = config["rootfs"]["diff_ids"]
            .as_array()
            .into_iter()
            .flatten();
        for layer in layers.filter_map(Value::as_str) {
            chain = match chain.is_empty() {
                true => layer.to_owned(),
                false => Digest::of(format!("{chain} {layer}")).to_string(),
            };
            text += &format!("\n{chain}");
        }
    }
    files::write(&list(store), text.as_bytes(), 0o600)
}

/// Syncs the noted snapshots, or drops them if the host has booted since.
pub fn settle(store: &Store, set: &ImageSet) -> Result<()> {
    let Some(text) = files::read_if_present(&list(store))? else {
        return Ok(());
    };
    if !text.starts_with(&boot::id()?) {
        let snapshotter = set.snapshotter.as_deref().unwrap_or("overlayfs");
        let ask = |rest: &[&str]| {
            ask(
                set,
                &[&["snapshots", "--snapshotter", snapshotter], rest].concat(),
            )
        };
        let listing = ask(&["list"])?;
        let present: BTreeSet<_> = tree(listing.lines().filter_map(|it| it.split(' ').next()));
        // `KEY PARENT KIND`, where the key of an unfinished one has a space.
        let unfinished = listing.lines().filter(|it| it.starts_with("extract-"));
        let unfinished = unfinished.map(|it| Vec::from_iter(it.split(' ').take(2)).join(" "));
        let noted = text.lines().rev().filter(|it| present.contains(it));
        for key in unfinished.chain(noted.map(str::to_owned)) {
            // One that an earlier image builds on cannot go, and is sound.
            ask(&["remove", key.trim_end()]).ok();
        }
    }
    if let Ok(root) = File::open(&set.root) {
        rustix::fs::syncfs(root)?;
    }
    files::remove(&list(store))?;
    Ok(files::sync(store.root())?)
}
