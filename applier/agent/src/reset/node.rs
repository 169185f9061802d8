//! Ends a host's life as a node: its pods, their mounts, and what kubeadm wrote.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Result, bail};
use kbundle_protocol::{
    DataDirs, PROBE_PREFIX, paths,
    paths::{KUBELET, MANIFESTS, PKI},
};
use rustix::process::{Signal, kill_process};

use super::mounts;
use crate::{
    host::{
        command, facts,
        files::{self, UNFINISHED, name_of},
        process::Process,
        systemd,
    },
    state::{
        baseline::{self, Baseline},
        receipt,
    },
};

/// kubeadm writes here, wherever the kubelet keeps its pods.
const STATIC_PODS: [&str; 4] = [
    "etcd.yaml",
    "kube-apiserver.yaml",
    "kube-controller-manager.yaml",
    "kube-scheduler.yaml",
];
/// What the kubelet makes in its `--root-dir`. A site may keep anything else there.
const KUBELET_STATE: [&str; 12] = [
    "actuated_pods_state",
    "allocated_pods_state",
    "cpu_manager_state",
    "device-plugins",
    "dra_manager_state",
    "image_manager",
    "memory_manager_state",
    "plugins",
    "plugins_registry",
    "pod-resources",
    "pod_status_manager_state",
    "pods",
];
/// What kubeadm makes in [`KUBELET`].
const KUBELET_CONFIGS: [&str; 3] = ["config.yaml", "instance-config.yaml", "kubeadm-flags.env"];

pub fn is_in_a_cluster() -> bool {
    Path::new(paths::KUBERNETES).join("kubelet.conf").exists()
}

/// Where etcd's manifest, if there ever was one, puts the data.
pub fn etcd_directory() -> Result<Option<PathBuf>> {
    if let Some(directory) = facts::etcd_directory() {
        baseline::update(|baseline| baseline.etcd_data = Some(directory))?;
    }
    Ok(baseline::read()?.and_then(|baseline| baseline.etcd_data))
}

/// Leaves etcd's data where it is.
pub fn leave(dirs: &DataDirs, baseline: &Baseline) -> Result<()> {
    stop("kubelet.service")?;
    crate::kube::detour::forget()?;
    let directories = [&*dirs.kubelet, Path::new(KUBELET)];
    let is_kubelets = |entry: &Path| {
        let name = name_of(entry);
        KUBELET_STATE.contains(&name)
            && (name == "pods" || baseline.was_node || !baseline.had(entry))
    };
    // Before the pods end, so that nothing deletes the data of a volume through its mount.
    for directory in directories {
        mounts::detach_in(directory, is_kubelets)?;
    }
    remove_pods(&dirs.cri_socket)?;
    kill_all_in(|cgroup| cgroup.starts_with("/kubepods"))?;
    stop("kubepods.slice")?;
    remove_unused_network_namespaces()?;
    for directory in directories {
        mounts::clear(directory, is_kubelets)?;
        // The kubelet makes this directory, but its name invites others.
        let checkpoints = directory.join("checkpoints");
        if baseline.was_node || !baseline.had(&checkpoints) {
            mounts::clear(&checkpoints, |entry| {
                name_of(entry).starts_with("checkpoint-") && name_of(entry).ends_with(".tar")
            })?;
            mounts::remove_if_empty(&checkpoints)?;
        }
    }
    mounts::clear(Path::new(KUBELET), |entry| {
        KUBELET_CONFIGS.contains(&name_of(entry))
    })?;
    let temporary = Path::new(paths::KUBERNETES).join("tmp");
    mounts::clear(&temporary, |entry| name_of(entry).starts_with("kubeadm-"))?;
    mounts::remove_if_empty(&temporary)?;
    mounts::clear(Path::new(MANIFESTS), |entry| {
        STATIC_PODS.contains(&name_of(entry)) || name_of(entry).starts_with(PROBE_PREFIX)
    })?;
    receipt::release(Path::new(paths::ETCD_GUARD))?;
    paths::kubeconfigs().try_for_each(|path| files::remove(Path::new(&path)))?;
    remove_certificates()
}

/// Removes the certificates of kubeadm and the kubelet. A site's own files beside them stay.
pub fn remove_certificates() -> Result<()> {
    let kubelets = Path::new(KUBELET).join("pki");
    mounts::clear(&kubelets, |entry| name_of(entry).starts_with("kubelet"))?;
    mounts::remove_if_empty(&kubelets)?;
    paths::pki_files().try_for_each(|path| files::remove(Path::new(&path)))?;
    mounts::remove_if_empty(&Path::new(PKI).join("etcd"))
}

pub fn stop(unit: &str) -> Result<()> {
    // A unit that keeps failing is not active, and would be started again.
    if systemd::state(unit)?.exists {
        systemd::stop(unit)
    } else {
        Ok(())
    }
}

/// Through the runtime, whichever it is, so that it also takes the pods' networks down. kubeadm is the CRI client at hand.
fn remove_pods(socket: &Path) -> Result<()> {
    let program = Path::new(paths::CURRENT).join("bin/kubeadm");
    if !program.exists() {
        return Ok(());
    }
    let mut kubeadm = command::new(program);
    kubeadm.args([
        "reset",
        "--force",
        "--skip-phases=preflight,remove-etcd-member",
    ]);
    kubeadm.arg(format!("--cri-socket=unix://{}", socket.display()));
    // It empties these whoever's files are there, and with a kubeconfig would wait for a cluster that may be gone.
    let hidden = [KUBELET, paths::KUBERNETES].map(Path::new);
    mounts::hiding(&hidden, || command::attempt(kubeadm))?
        .checked("kubeadm reset")
        .map(drop)
}

/// Copies a tree into a directory.
/// With owners, modes and links as they are. The copy gets its name once it is whole and on the disk.
pub fn copy_into(path: &Path, directory: &Path) -> Result<()> {
    let (unfinished, copy) = (
        directory.join(UNFINISHED),
        directory.join(path.file_name().unwrap_or_default()),
    );
    fs::create_dir_all(directory)?;
    files::remove(&unfinished)?;
    let mut cp = command::new("cp");
    cp.args(["-a", "-x", "--"]).arg(path).arg(&unfinished);
    command::attempt(cp)?.checked("cp")?;
    rustix::fs::syncfs(fs::File::open(directory)?)?;
    files::remove(&copy)?;
    Ok(fs::rename(unfinished, copy)?)
}

/// Kills the processes in the matching cgroups, which a runtime that is down or broken has left running.
pub fn kill_all_in(is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
    let is_inside = |process: &Process| {
        let lives = fs::read_link(process.path("exe")).is_ok();
        lives && process.cgroups().iter().any(|it| is_unwanted(&it.pathname))
    };
    // A host that is itself a pod has such a cgroup around everything.
    if is_inside(&Process::own()) {
        return Ok(());
    }
    for round in 0.. {
        let found: Vec<_> = Process::all().filter(is_inside).collect();
        match found.first() {
            None => break,
            Some(process) if round == 300 => bail!(
                "the pod's process {} does not end; reboot the host",
                process.0.as_raw_nonzero()
            ),
            // It fails only for a process that has just ended.
            Some(_) => found
                .iter()
                .for_each(|process| kill_process(process.0, Signal::KILL).unwrap_or_default()),
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn remove_unused_network_namespaces() -> Result<()> {
    let inode = |path: &Path| path.metadata().ok().map(|found| found.ino());
    let used: Vec<_> = Process::all()
        .filter_map(|it| inode(&it.path("ns/net")))
        .collect();
    mounts::clear(Path::new("/run/netns"), |entry| {
        name_of(entry).starts_with("cni-")
            && inode(entry).is_some_and(|inode| !used.contains(&inode))
    })
}
