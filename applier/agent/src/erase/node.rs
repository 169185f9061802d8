//! Ends a host's life as a node: its pods, their mounts, and what kubeadm wrote.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Result, bail};
use kbundle_protocol::{Homes, paths};
use rustix::process::{Pid, Signal, kill_process};

use super::{
    baseline::{self, Baseline},
    mounts,
};
use crate::{command, files, systemd};

const MANIFESTS: &str = "/etc/kubernetes/manifests";
const PKI: &str = "/etc/kubernetes/pki";
/// kubeadm writes here, wherever the kubelet keeps its pods.
const KUBELET: &str = "/var/lib/kubelet";
const STATIC_PODS: [&str; 4] = [
    "etcd.yaml",
    "kube-apiserver.yaml",
    "kube-controller-manager.yaml",
    "kube-scheduler.yaml",
];
/// What sites put in the kubelet's directory.
const SITE_FILES: [&str; 2] = ["config.json", "seccomp"];
const UNFINISHED: &str = ".kbundle-new";
const KEY_PAIRS: [&str; 11] = [
    "apiserver",
    "apiserver-etcd-client",
    "apiserver-kubelet-client",
    "etcd/ca",
    "etcd/healthcheck-client",
    "etcd/peer",
    "etcd/server",
    "front-proxy-ca",
    "front-proxy-client",
    "sa",
    // Last, because it shows which cluster a half-cleaned host was in.
    "ca",
];

pub fn is_in_a_cluster() -> bool {
    Path::new(paths::KUBERNETES).join("kubelet.conf").exists()
}

/// Where etcd's manifest, if there ever was one, puts the data.
pub fn etcd_directory() -> Result<Option<PathBuf>> {
    let manifest =
        files::read_if_present(&Path::new(MANIFESTS).join("etcd.yaml"))?.unwrap_or_default();
    let flag = |line: &str| {
        Some(PathBuf::from(
            line.split_once("--data-dir=")?
                .1
                .trim_end_matches(['\'', '"']),
        ))
    };
    if let Some(directory) = manifest.lines().find_map(flag) {
        baseline::update(|baseline| baseline.etcd_data = Some(directory))?;
    }
    Ok(baseline::read()?.and_then(|baseline| baseline.etcd_data))
}

/// Leaves etcd's data where it is.
pub fn leave(homes: &Homes, baseline: &Baseline) -> Result<()> {
    stop("kubelet.service")?;
    let kubelet_directories = [&*homes.kubelet, Path::new(KUBELET)];
    for directory in kubelet_directories {
        if let Some(real) = files::if_present(directory.canonicalize())? {
            let is_kubelets =
                |name: &str| directory == Path::new(KUBELET) || name == "pods" || name == "plugins";
            let inside: Vec<_> = files::entries(&real)
                .into_iter()
                .filter(|entry| is_kubelets(name_of(entry)))
                .collect();
            mounts::detach(|point| inside.iter().any(|entry| point.starts_with(entry)))?;
        }
    }
    sparing_site_files(|| remove_pods(&homes.cri_socket))?;
    kill_all_in(|cgroup| cgroup.starts_with("/kubepods"))?;
    stop("kubepods.slice")?;
    remove_unused_network_namespaces()?;

    for directory in kubelet_directories {
        mounts::clear(directory, |entry| {
            let name = name_of(entry);
            !SITE_FILES.contains(&name)
                && (baseline.is_new(entry)
                    || name == "pods"
                    || (baseline.was_node && name.starts_with("plugins")))
        })?;
    }
    mounts::remove_tree(&Path::new(paths::KUBERNETES).join("tmp"))?;
    mounts::clear(Path::new(MANIFESTS), |entry| {
        STATIC_PODS.contains(&name_of(entry))
    })?;
    let keys = KEY_PAIRS
        .iter()
        .flat_map(|name| ["key", "pub", "crt"].map(|ending| format!("{PKI}/{name}.{ending}")));
    paths::kubeconfigs()
        .chain(keys)
        .try_for_each(|path| files::remove(Path::new(&path)))?;
    mounts::remove_if_empty(&Path::new(PKI).join("etcd"))
}

pub fn name_of(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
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
    // With a kubeconfig it would wait for a cluster that may be gone, and it empties the directory of certificates.
    let nowhere = Path::new(paths::STATE).join("nowhere");
    kubeadm.args([
        "reset",
        "--force",
        "--skip-phases=preflight,remove-etcd-member",
    ]);
    kubeadm
        .arg("--kubeconfig")
        .arg(&nowhere)
        .arg("--cert-dir")
        .arg(&nowhere);
    kubeadm.arg(format!("--cri-socket=unix://{}", socket.display()));
    command::attempt(kubeadm)?
        .checked("kubeadm reset")
        .map(drop)
}

/// kubeadm empties two directories in which a site may have files of its own. The copies outlast a run that is cut off.
fn sparing_site_files(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let shelf = Path::new(paths::STATE).join("spared");
    let places =
        [MANIFESTS, KUBELET].map(|home| (Path::new(home), shelf.join(name_of(Path::new(home)))));
    for (home, copies) in &places {
        let is_sites = |entry: &PathBuf| match *home == Path::new(MANIFESTS) {
            true => !STATIC_PODS.contains(&name_of(entry)) && name_of(entry) != UNFINISHED,
            false => SITE_FILES.contains(&name_of(entry)),
        };
        for entry in files::entries(home).into_iter().filter(is_sites) {
            if !files::occupied(&copies.join(entry.file_name().unwrap_or_default())) {
                copy_into(&entry, copies)?;
            }
        }
    }
    let result = work();
    for (home, copies) in &places {
        files::remove(&copies.join(UNFINISHED))?;
        files::entries(copies)
            .iter()
            .try_for_each(|copy| copy_into(copy, home))?;
    }
    files::remove(&shelf)?;
    result
}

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

fn processes() -> impl Iterator<Item = (Pid, PathBuf)> {
    let process = |path: PathBuf| Some((Pid::from_raw(name_of(&path).parse().ok()?)?, path));
    files::entries(Path::new("/proc"))
        .into_iter()
        .filter_map(process)
}

/// For what a runtime that is down or broken has left running.
pub fn kill_all_in(is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
    let is_inside = |process: &Path| {
        let cgroups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        let lives = fs::read_link(process.join("exe")).is_ok();
        lives
            && cgroups
                .lines()
                .filter_map(|line| line.splitn(3, ':').nth(2))
                .any(&is_unwanted)
    };
    // A host that is itself a pod has such a cgroup around everything.
    if is_inside(Path::new("/proc/self")) {
        return Ok(());
    }
    for round in 0.. {
        let found: Vec<_> = processes().filter(|(_, path)| is_inside(path)).collect();
        match found.first() {
            None => break,
            Some((_, path)) if round == 300 => bail!(
                "the pod's process {} does not end; reboot the host",
                name_of(path)
            ),
            // It fails only for a process that has just ended.
            Some(_) => found
                .iter()
                .for_each(|&(pid, _)| kill_process(pid, Signal::KILL).unwrap_or_default()),
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn remove_unused_network_namespaces() -> Result<()> {
    let inode = |path: &Path| path.metadata().ok().map(|found| found.ino());
    let used: Vec<_> = processes()
        .filter_map(|(_, path)| inode(&path.join("ns/net")))
        .collect();
    mounts::clear(Path::new("/run/netns"), |entry| {
        name_of(entry).starts_with("cni-")
            && inode(entry).is_some_and(|inode| !used.contains(&inode))
    })
}
