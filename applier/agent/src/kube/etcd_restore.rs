//! A control plane's part in a restore: putting its former state aside, and making etcd's data from a snapshot.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Blob;
use kbundle_protocol::{AgentError, DataDirs, ErrorKind, RestoreEtcd, Stage, Unfinished, paths};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::Value;

use super::etcd_image;
use crate::{
    host::{
        command::{self, Output},
        files,
    },
    reset::{is_etcds, is_restore_staging, node},
    state::{baseline, checkpoint, receipt},
    store::Store,
};

pub fn set_aside(store: &Store, dirs: &DataDirs) -> Result<PathBuf> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    let (all, receipt) = (store.root().join("before-restore"), receipt::read()?);
    // What a restore that was cut off has made is only a copy of the backup.
    let is_retry = receipt.unfinished.contains(&Unfinished::Rejoin)
        && receipt.membership.is_none_or(|it| it.stage != Stage::Done);
    let first = files::entries(&all).pop().filter(|_| is_retry);
    let aside = match &first {
        Some(first) => first.join(format!("retry-{now}")),
        None => all.join(now.to_string()),
    };
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(aside.join("etcd"))?;
    if let Some(kubernetes) = files::if_present(fs::canonicalize(paths::KUBERNETES))? {
        node::copy_into(&kubernetes, &aside)?;
    }
    let etcd = node::etcd_directory()?.unwrap_or_else(|| dirs.etcd.clone());
    checkpoint::take(Unfinished::Rejoin, &[])?;
    node::leave(dirs, &baseline::read()?.unwrap_or_default())?;
    for entry in files::entries(&etcd).iter().filter(|entry| is_etcds(entry)) {
        move_into(entry, &aside.join("etcd"))
            .with_context(|| format!("moving {} to {}", entry.display(), aside.display()))?;
    }
    // The node may come back with another pod range.
    let receipt = receipt::read()?;
    let mut bridges = receipt
        .paths
        .keys()
        .filter(|path| path.ends_with(paths::POD_NETWORK_CONFIG));
    bridges.try_for_each(|path| receipt::release(path))?;
    files::sync_system()?;
    receipt::update(|receipt| {
        receipt.set_aside();
        Ok(())
    })?;
    files::remove(&checkpoint::root())?;
    Ok(first.unwrap_or(aside))
}

fn move_into(path: &Path, directory: &Path) -> Result<()> {
    match fs::rename(path, directory.join(path.file_name().unwrap_or_default())) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            node::copy_into(path, directory)?;
            files::remove(path)
        }
        result => Ok(result?),
    }
}

pub fn restore_etcd(store: &Store, call: &RestoreEtcd) -> Result<()> {
    let (snapshot, data) = (store.partial(call.snapshot.digest), &call.member.data);
    if Blob::of_reader(File::open(&snapshot)?)? != call.snapshot {
        files::remove(&snapshot)?;
        anyhow::bail!(AgentError::new(
            ErrorKind::Corrupt,
            "the snapshot arrived damaged, and was discarded"
        ));
    }
    let replaces = files::occupied(&data.join("member"));
    ensure!(
        !replaces || receipt::read()?.unfinished.contains(&Unfinished::Address),
        "{} holds etcd's data already",
        data.display()
    );
    let staging = data.join(format!("{}{}", paths::RESTORE_STAGING, call.member.token));
    // An attempt that was cut off has left a whole copy of the data.
    for left in files::entries(data) {
        if is_restore_staging(&left) {
            files::remove(&left)?;
        }
    }
    fs::create_dir_all(data.parent().unwrap_or(data))?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&staging)?;

    let run = |arguments: &[String]| {
        let mut output = run_tool("etcdutl", arguments, call, &snapshot, &staging)?;
        // Some images of etcd 3.5 have only etcdctl, which could restore until 3.6.
        if !output.success && output.text.contains("executable file not found") {
            output = run_tool("etcdctl", arguments, call, &snapshot, &staging)?;
        }
        output.checked(&format!("etcdutl snapshot {}", arguments[0]))
    };
    let status = run(&["status", "--write-out=json"].map(str::to_owned))?;
    let revision = |line| serde_json::from_str::<Value>(line).ok()?["revision"].as_u64();
    let revision = status
        .lines()
        .find_map(revision)
        .context("etcdutl does not give the snapshot's revision")?;
    let member = &call.member;
    let peers = Vec::from_iter(
        member
            .peers
            .iter()
            .map(|(name, peer)| format!("{name}=https://{peer}")),
    );
    let own = member
        .peers
        .get(&member.name)
        .context("it is not among the members")?;
    let mut arguments = vec![
        "restore".to_owned(),
        "--data-dir=/restored/data".to_owned(),
        format!("--name={}", member.name),
        format!("--initial-cluster={}", peers.join(",")),
        format!("--initial-advertise-peer-urls=https://{own}"),
        format!("--initial-cluster-token={}", member.token),
    ];
    if member.goes_back {
        arguments.extend([
            format!("--bump-revision={}", revision_bump(revision)),
            "--mark-compacted".to_owned(),
        ]);
    }
    run(&arguments)?;
    rustix::fs::syncfs(File::open(&staging)?)?;
    // In one step, so that the host has data at every moment.
    let how = if replaces {
        RenameFlags::EXCHANGE
    } else {
        RenameFlags::empty()
    };
    renameat_with(
        CWD,
        staging.join("data/member"),
        CWD,
        data.join("member"),
        how,
    )?;
    files::sync(data)?;
    files::remove(&staging)?;
    files::remove(&snapshot)
}

/// Clients that run on must find the revision that they know compacted, or they wait for it and miss all changes until then.
/// An earlier restore may have raised it by any fixed amount, so the new one is the time in microseconds.
fn revision_bump(revision: u64) -> u64 {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    now.saturating_sub(revision).max(1_000_000)
}

fn run_tool(
    tool: &str,
    arguments: &[String],
    call: &RestoreEtcd,
    snapshot: &Path,
    staging: &Path,
) -> Result<Output> {
    let mounts = [
        (snapshot, "/snapshot.db", "ro"),
        (staging, "/restored", "rw"),
    ];
    let words = etcd_image::ctr_run(&call.containerd, &[], &mounts, &call.image);
    let mut ctr = command::new(&words[0]);
    ctr.args(&words[1..])
        .arg(format!("kbundle-{tool}-{}", call.member.token));
    ctr.args([tool, "snapshot"])
        .args(arguments)
        .arg("/snapshot.db");
    command::attempt(ctr)
}
