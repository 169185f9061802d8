//! Saves etcd's snapshots, through its JSON gateway, so that no etcdctl is needed.

use std::{
    fs::{self, File},
    io::{BufReader, Read, Write},
    net::SocketAddr,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::Blob;
use kbundle_protocol::{ReadSnapshot, Server, SnapshotPiece};
use serde_json::Value;

use super::http;
use crate::{host::files, store::Store};

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
/// etcd ends a snapshot with the SHA-256 of all before.
const CHECKSUM_SIZE: u64 = 32;

pub fn save(store: &Store, address: SocketAddr, name: &str) -> Result<PathBuf> {
    store.create()?;
    let unchecked = store.snapshots().join(".unchecked");
    if let Err(error) = download(address, &unchecked).and_then(|()| check(&unchecked)) {
        files::remove(&unchecked)?;
        return Err(error.context("saving etcd's snapshot"));
    }
    let path = store.snapshots().join(name);
    fs::rename(unchecked, &path)?;
    files::sync(&store.snapshots())?;
    Ok(path)
}

/// The names of those that upgrades have saved. They start with the time, so the oldest is first.
pub fn of_upgrades(store: &Store) -> Vec<String> {
    let files = files::entries(&store.snapshots());
    let names = files.iter().map(|path| files::name_of(path).to_owned());
    names
        .filter(|name| name.starts_with("before-") && name.ends_with(".db"))
        .collect()
}

pub fn read(store: &Store, call: &ReadSnapshot) -> Result<SnapshotPiece> {
    let file = File::open(store.snapshots().join(&call.name)).context("opening the snapshot")?;
    let size = file.metadata()?.len();
    let mut bytes = vec![0; call.length.min(size.saturating_sub(call.offset)) as usize];
    file.read_exact_at(&mut bytes, call.offset)?;
    Ok(SnapshotPiece {
        size,
        base64: BASE64_STANDARD.encode(bytes).into(),
    })
}

fn download(address: SocketAddr, path: &Path) -> Result<()> {
    let url = format!("https://{address}/v3/maintenance/snapshot");
    let response = http::client(Server::Etcd, TIME_LIMIT)?
        .post(url)
        .send("{}")?;
    ensure!(
        response.status().is_success(),
        "etcd answered {}",
        response.status()
    );
    let mut file = File::options()
        .create(true)
        .write(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?;
    let stream = BufReader::new(response.into_body().into_reader());
    for message in serde_json::Deserializer::from_reader(stream).into_iter::<Value>() {
        let message = message?;
        if let Some(error) = message.get("error") {
            bail!("etcd answered {error}");
        }
        let piece = message["result"]["blob"].as_str().unwrap_or_default();
        file.write_all(&BASE64_STANDARD.decode(piece)?)?;
    }
    Ok(file.sync_all()?)
}

pub fn check(path: &Path) -> Result<()> {
    let mut file = File::open(path)?;
    let length = file
        .metadata()?
        .len()
        .checked_sub(CHECKSUM_SIZE)
        .context("it is empty")?;
    let found = Blob::of_reader((&mut file).take(length))?;
    let mut checksum = Vec::new();
    file.read_to_end(&mut checksum)?;
    ensure!(
        found.digest.hex() == hex::encode(checksum),
        "it does not match its own checksum"
    );
    Ok(())
}
