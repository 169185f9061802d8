//! Returns a host to how kbundle found it. The receipt goes last, so a run that is cut off can be made again.

pub mod found;
pub mod mounts;
pub mod network;
pub mod node;
pub mod rules;

use std::{os::unix::net::UnixStream, path::Path};

use anyhow::{Result, ensure};
use kbundle_protocol::{DataDirs, Entry, ImageSet, Origin, Receipt, paths};

use crate::{
    host::{
        command,
        files::{self, name_of},
        systemd,
    },
    install::{images, programs, site_files},
    state::{
        baseline::{self, Baseline, LOG_DIRECTORIES, SHARED_DIRECTORIES},
        receipt,
    },
    store::Store,
};

/// These name their files in [`paths::CNI_CONFIGS`] for themselves. Podman and nerdctl keep theirs there too.
const NETWORK_ADDONS: [&str; 9] = [
    "antrea",
    "calico",
    "canal",
    "cilium",
    "flannel",
    "kube-ovn",
    "kuberouter",
    "multus",
    "weave",
];

const LOST_BASELINE: &str = "its baseline was lost, so what may have been there before stays: containerd's and the kubelet's data, logs \
    and the bridge. Sysctls, swap and the host's own containerd are not put back";

/// Returns what could not be undone, and does not stand in the way of the rest.
pub fn erase(store: &Store, dirs: &DataDirs) -> Result<Vec<String>> {
    let receipt = receipt::read()?;
    let mut left = Vec::new();
    // Without a baseline no program was installed.
    if let Some(baseline) = baseline::read()? {
        ensure!(
            receipt.membership.is_some() || !node::is_in_a_cluster(),
            "it is in a cluster that kbundle did not bring it into, so nothing was removed"
        );
        let failures = uninstall(store, dirs, &receipt, &baseline)?
            .into_iter()
            .filter_map(Result::err);
        left.extend(
            failures.map(|error| format!("a reboot clears what is left after this: {error:#}")),
        );
        left.extend(baseline.is_lost.then(|| LOST_BASELINE.to_owned()));
    } else {
        release_files(&receipt)?;
        release_directories(&receipt)?;
    }
    for (file, unit) in [
        (paths::FIREWALLD_POLICIES[0], "firewalld.service"),
        (paths::FAPOLICYD_RULES, "fapolicyd.service"),
    ] {
        if receipt.paths.contains_key(Path::new(file)) {
            left.extend(
                systemd::refresh(unit).err().map(|error| {
                    format!("{unit} keeps kbundle's rules until it restarts: {error:#}")
                }),
            );
        }
    }
    clear_own(paths::AGENTS, |name| {
        name == "kbundle-agent" || programs::is_an_agent(name)
    })?;
    clear_own(paths::PROGRAMS, |name| {
        ["current", "generations"].contains(&name)
    })?;
    mounts::remove_tree(store.root())?;
    store
        .root()
        .parent()
        .map_or(Ok(()), mounts::remove_if_empty)?;
    let copies = Path::new(paths::STATE).join("replaced");
    let is_known = |copy: &Path| {
        receipt
            .paths
            .values()
            .any(|it| *it == Origin::Replaced(copy.to_owned()))
    };
    mounts::clear(&copies, |copy| !receipt.rebuilt || is_known(copy))?;
    mounts::remove_if_empty(&copies)?;
    if copies.exists() {
        left.push(format!(
            "its receipt was lost, so the files that kbundle replaced stay in {}",
            copies.display()
        ));
    }
    files::sync_system()?;
    files::remove(&baseline::location())?;
    clear_own(paths::STATE, |name| {
        [
            "baseline.json",
            "checkpoints",
            "renewal.json",
            "resolv.conf",
            "runs.json",
        ]
        .contains(&name)
    })?;
    clear_own(paths::STATE, |name| name == "receipt.json")?;
    files::remove(Path::new(paths::LOCK))?;
    // Or a power cut would bring parts of the node back.
    files::sync_system()?;
    Ok(left)
}

/// Removes a directory of kbundle's, but for what an operator keeps there.
fn clear_own(directory: &str, is_own: impl Fn(&str) -> bool) -> Result<()> {
    mounts::clear(Path::new(directory), |entry| {
        is_own(files::final_name(entry))
    })?;
    mounts::remove_if_empty(Path::new(directory))
}

/// An error stops it. The results in the list are of steps that the others can do without.
fn uninstall(
    store: &Store,
    dirs: &DataDirs,
    receipt: &Receipt,
    baseline: &Baseline,
) -> Result<Vec<Result<()>>> {
    let units: Vec<_> = receipt
        .paths
        .keys()
        .filter(|path| path.parent() == Some(Path::new("/etc/systemd/system")) && path.is_file())
        .filter(|path| !receipt.files.contains(*path) || is_a_new_unit(path, receipt))
        .map(|path| name_of(path))
        .collect();
    // First, so that a reboot in the middle starts nothing again.
    for unit in &units {
        command::run("systemctl", &["disable", unit])?;
    }
    let was_control_plane = receipt
        .membership
        .as_ref()
        .is_some_and(|it| it.entry != Entry::WorkerJoin);
    let etcd = node::etcd_directory()?.or_else(|| was_control_plane.then(|| dirs.etcd.clone()));
    node::leave(dirs, baseline)?;
    if let Some(etcd) = &etcd {
        mounts::clear(etcd, is_etcds)?;
    }

    let mut results = Vec::new();
    let owns_runtime = receipt
        .paths
        .contains_key(Path::new(paths::CONTAINERD_CONFIG));
    if !owns_runtime {
        results.push(remove_images(store));
    }
    units.iter().try_for_each(|unit| node::stop(unit))?;
    if owns_runtime {
        node::kill_all_in(|cgroup| cgroup.ends_with("/containerd.service"))?;
        mounts::clear(Path::new("/run/containerd"), |_| true)?;
        mounts::clear(&dirs.containerd, |entry| {
            let is_containerds =
                name_of(entry).starts_with("io.containerd.") || name_of(entry) == "tmpmounts";
            // Of a root that `merge.containerd` moved, nothing was noted.
            is_containerds && !baseline.had(entry)
        })?;
    }
    results.extend(network::restore(baseline));
    for user in baseline
        .new_users
        .iter()
        .filter(|user| command::run("id", &[user]).is_ok())
    {
        results.push(command::run("userdel", &[user]).map(drop));
    }

    remove_logs(baseline)?;
    mounts::clear(Path::new("/run/cni/networks"), |entry| {
        name_of(entry) == "kbundle"
    })?;
    mounts::clear(Path::new("/var/lib/cni/results"), |entry| {
        name_of(entry).starts_with("kbundle-")
    })?;
    // What a network add-on wrote there would capture the pods of the host's next cluster.
    mounts::clear(Path::new(paths::CNI_CONFIGS), |entry| {
        baseline.is_new(entry)
            && !receipt.paths.contains_key(entry)
            && NETWORK_ADDONS
                .iter()
                .any(|name| name_of(entry).contains(name))
    })?;
    release_files(receipt)?;
    let usual = LOG_DIRECTORIES
        .iter()
        .chain(&SHARED_DIRECTORIES)
        .map(Path::new);
    for directory in usual {
        prune(directory, baseline)?;
    }
    // The site may have made anything in these, such as the directory of a volume that is still empty.
    for directory in [&*dirs.kubelet, &dirs.containerd]
        .into_iter()
        .chain(etcd.as_deref())
    {
        prune_upwards(directory, baseline)?;
    }
    // They may have held one of those until now.
    release_directories(receipt)?;

    command::run("systemctl", &["daemon-reload"])?;
    for unit in units
        .iter()
        .filter(|unit| command::run("systemctl", &["is-failed", unit]).is_ok())
    {
        command::run("systemctl", &["reset-failed", unit])?;
    }
    for unit in &baseline.enabled_units {
        if systemd::state(unit)?.exists {
            results.push(systemd::enable(unit));
            // The host's own, whose unit kbundle's had taken the place of.
            if unit == "containerd.service" && units.contains(&&**unit) {
                results.push(systemd::restart(unit));
            }
        }
    }
    if receipt
        .paths
        .contains_key(Path::new(paths::NETWORK_MANAGER_CONFIG))
    {
        results.push(systemd::reload("NetworkManager.service"));
    }
    Ok(results)
}

/// The kubelet's, which it names for pods, and the audit log of the CIS profile.
fn remove_logs(baseline: &Baseline) -> Result<()> {
    let is_a_pods =
        |entry: &Path| baseline.is_new(entry) && name_of(entry).matches('_').count() == 2;
    let leads_to_a_pods = |entry: &Path| {
        entry
            .read_link()
            .is_ok_and(|to| to.starts_with("/var/log/pods"))
    };
    mounts::clear(Path::new("/var/log/containers"), |entry| {
        baseline.is_new(entry) && leads_to_a_pods(entry)
    })?;
    mounts::clear(Path::new("/var/log/pods"), |entry| {
        is_a_pods(entry) && is_directory(entry)
    })?;
    let audit = Path::new(paths::AUDIT_LOGS);
    mounts::clear(audit, |entry| {
        baseline.is_new(audit)
            && name_of(entry).starts_with("audit")
            && name_of(entry).contains(".log")
    })
}

/// What etcd and a restore make in its directory.
pub fn is_etcds(entry: &Path) -> bool {
    name_of(entry) == "member" || is_restore_staging(entry)
}

pub fn is_restore_staging(entry: &Path) -> bool {
    name_of(entry).starts_with(paths::RESTORE_STAGING)
}

/// Of a bundle's files. One that took the place of a unit of the host's leaves that unit running.
fn is_a_new_unit(path: &Path, receipt: &Receipt) -> bool {
    let name = name_of(path);
    let is_unit = [".mount", ".path", ".service", ".socket", ".timer"]
        .iter()
        .any(|it| name.ends_with(it))
        && !name.contains("@.");
    let is_packaged = ["/lib/systemd/system", "/usr/lib/systemd/system"]
        .iter()
        .any(|it| Path::new(it).join(name).exists());
    is_unit && !is_packaged && receipt.paths.get(path) == Some(&Origin::Created)
}

/// From a containerd of the host's own. Its other images and namespaces stay.
fn remove_images(store: &Store) -> Result<()> {
    let ctr = Path::new(paths::CURRENT).join("bin/ctr");
    let set = files::read_unless_damaged::<ImageSet>(&store.image_list())?;
    let Some(set) = set.filter(|set| ctr.exists() && !set.images.is_empty()) else {
        return Ok(());
    };
    ensure!(
        UnixStream::connect(&set.socket).is_ok(),
        "containerd is not running, so it keeps the bundle's images"
    );
    let mut remove = command::new(ctr);
    remove.arg("--address").arg(&set.socket).args([
        "--namespace",
        "k8s.io",
        "images",
        "remove",
        "--sync",
    ]);
    remove.args(set.images.iter().flat_map(images::all_names));
    command::attempt(remove)?
        .checked("ctr images remove")
        .map(drop)
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn release_files(receipt: &Receipt) -> Result<()> {
    receipt
        .edited
        .iter()
        .try_for_each(|path| receipt::undo_edit(path))?;
    let mut written = receipt.paths.keys().filter(|path| !is_directory(path));
    written.try_for_each(|path| receipt::release(path))?;
    match receipt.paths.contains_key(Path::new(site_files::HOSTNAME)) {
        true => site_files::take_hostname(),
        false => Ok(()),
    }
}

fn release_directories(receipt: &Receipt) -> Result<()> {
    let mut created = receipt
        .paths
        .iter()
        .rev()
        .filter(|(_, origin)| **origin == Origin::Created);
    created.try_for_each(|(path, _)| mounts::remove_if_empty(path))
}

/// Removes the new directories in and above `directory` that hold no file.
fn prune(directory: &Path, baseline: &Baseline) -> Result<()> {
    let mut found: Vec<_> = files::entries(directory)
        .into_iter()
        .filter(|entry| baseline.is_new(entry) && is_directory(entry))
        .collect();
    let mut next = 0;
    while let Some(inner) = found.get(next) {
        let deeper = if mounts::is_mount(inner)? {
            Vec::new()
        } else {
            files::entries(inner)
        };
        found.extend(deeper.into_iter().filter(|entry| is_directory(entry)));
        next += 1;
    }
    found
        .iter()
        .rev()
        .try_for_each(|path| mounts::remove_if_empty(path))?;
    prune_upwards(directory, baseline)
}

/// Removes `directory` and those above it, as far as they are new and empty.
fn prune_upwards(directory: &Path, baseline: &Baseline) -> Result<()> {
    let mut new = directory
        .ancestors()
        .take_while(|path| baseline.is_new(path));
    new.try_for_each(mounts::remove_if_empty)
}
