//! Whether a host's file systems can take what the run writes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use kbundle_bundles::Blob;
use kbundle_manifests::{Check, inventory::Host};
use kbundle_protocol::{Directory, Reserve, Stage, paths};

use crate::{
    diff::{NodeDiff, change::Change},
    kube::objects::quantity,
    model::{DesiredState, JoinState, Node, data_dirs},
    problem::Problem,
    render::cis,
    text::megabytes,
};

/// etcd sets aside two log files of 64 MB as it starts.
const ETCD_BYTES: u64 = 200_000_000;
/// The higher of the kubelet's default thresholds for free space.
const EVICTION_THRESHOLD: &str = "15%";

pub fn check(desired: &DesiredState, diff: &NodeDiff, installing: bool) -> Vec<Problem> {
    let node = diff.node;
    let find = |path: &Path| {
        node.facts()
            .directories
            .iter()
            .find(|directory| directory.path == path)
    };
    let (store, kubelet) = (
        data_dirs::store_directory(node.config()),
        data_dirs::kubelet_directory(node.config()),
    );
    let joining = installing && node.join_state != JoinState::Member;
    let new_etcd = (node.is_control_plane() || desired.is_in_etcd(node))
        && matches!(
            node.join_state,
            JoinState::Fresh | JoinState::Unfinished(_, Stage::Started)
        );

    let mut writes = vec![(&*store, store_bytes(desired, diff))];
    if installing {
        writes.extend([
            (Path::new(paths::PROGRAMS), program_bytes(diff)),
            (&*node.runtime.root, image_bytes(diff)),
        ]);
    }
    if joining {
        writes.extend(
            [&*kubelet, Path::new("/etc"), Path::new(paths::COMMANDS)].map(|path| (path, 100_000)),
        );
        writes.extend(new_etcd.then_some((&*desired.settings.etcd_directory, ETCD_BYTES)));
    }
    if installing {
        writes.extend(etcd_copies(desired, diff, &store));
    }
    let sent = diff
        .packs
        .iter()
        .map(|pack| pack.compressed.size)
        .sum::<u64>();
    let logged = node
        .facts()
        .input_log
        .as_ref()
        .map(|log| (log, sent + desired.restored_bytes.unwrap_or(0)));
    let mut problems = Vec::new();
    let writes = Vec::from_iter(
        writes
            .into_iter()
            .filter(|&(_, bytes)| bytes > 0)
            .filter_map(|(path, bytes)| Some((find(path)?, bytes))),
    );
    for &(directory, _) in &writes {
        let runs_programs =
            directory.path == Path::new(paths::PROGRAMS) || directory.path == node.runtime.root;
        // Under the CIS profile, an earlier life as a control plane has given it to the user `etcd`.
        let is_etcds_own = cis::is_on(desired) && directory.path == desired.settings.etcd_directory;
        let flaw = match directory {
            Directory {
                read_only: true, ..
            } => Some("is read-only"),
            Directory { noexec: true, .. } if runs_programs => {
                Some("is mounted noexec, and programs must run from it")
            }
            Directory {
                root_only: false, ..
            } if !is_etcds_own => Some("can be changed by users other than root"),
            _ => None,
        };
        let remedy = "mount it otherwise, bind another directory there, or move containerd's with `dirs` in the inventory";
        problems.extend(flaw.map(|flaw| {
            Problem::new(
                Check::Directories,
                format!("{} {flaw}", directory.path.display()),
                remedy,
            )
        }));
    }
    let has_kubelet = joining || node.join_state == JoinState::Member;
    let extras = diff
        .findings
        .writes
        .iter()
        .filter(|_| installing)
        .map(|(directory, bytes)| (directory, *bytes));
    problems.extend(shortages(
        node,
        writes.into_iter().chain(logged).chain(extras),
        has_kubelet,
    ));

    if installing && new_etcd {
        let path = &desired.settings.etcd_directory;
        problems.extend(of_new_etcd(node, path, find(path)));
    }
    problems
}

/// Whether a new member of etcd may keep its data at `path`.
fn of_new_etcd(node: &Node, path: &Path, found: Option<&Directory>) -> Option<Problem> {
    // What else lies there on a host that kbundle has installed before was let in then.
    let is_taken = |it: &Directory| {
        (it.has_etcd_member && !node.rejoins)
            || (it.has_content && node.facts().receipt.generation.is_none())
    };
    let path = path.display();
    let (cause, remedy) = match found {
        None => (
            format!("the cluster keeps etcd's data in {path}"),
            "set data-dir under [cluster.etcd] to that, so that it can be checked",
        ),
        Some(it) if is_taken(it) => (
            format!("{path} is not empty, and may hold another cluster's data"),
            "kbundle never deletes it: move it away, or empty it",
        ),
        Some(_) => return None,
    };
    Some(Problem::new(Check::EtcdData, cause, remedy))
}

/// The file systems that lack room for these writes. With `has_kubelet`, room is what it leaves before it evicts pods.
pub fn shortages<'a>(
    node: &Node,
    writes: impl IntoIterator<Item = (&'a Directory, u64)>,
    has_kubelet: bool,
) -> Vec<Problem> {
    let mut by_device: BTreeMap<u64, Vec<(&Directory, u64)>> = BTreeMap::new();
    for (directory, bytes) in writes.into_iter().filter(|&(_, bytes)| bytes > 0) {
        by_device
            .entry(directory.device)
            .or_default()
            .push((directory, bytes));
    }
    let kubelet = data_dirs::kubelet_directory(node.config());
    let watched = node
        .facts()
        .directories
        .iter()
        .filter(|it| has_kubelet && (it.path == kubelet || it.path == node.runtime.root));
    let watched = Vec::from_iter(watched.map(|it| it.device));
    let shortage = |writes: Vec<(&Directory, u64)>| {
        let space = writes[0].0;
        let reserve = if watched.contains(&space.device) {
            reserve(node.config()).of(space.total_bytes)
        } else {
            0
        };
        let needed: u64 = writes.iter().map(|(_, bytes)| bytes).sum();
        let paths = BTreeSet::from_iter(writes.iter().map(|(it, _)| it.path.to_string_lossy()));
        let mut cause = format!(
            "the file system of {} has {} free, and needs {}",
            Vec::from_iter(paths).join(", "),
            megabytes(space.free_bytes),
            megabytes(needed)
        );
        if reserve > 0 {
            let percent = (100.0 * reserve as f64 / space.total_bytes as f64).round();
            cause += &format!(
                ", plus the {} ({percent}%) below which the kubelet evicts pods",
                megabytes(reserve)
            );
        }
        let remedy = match node.join_state {
            JoinState::Member => "free some space, or make the file system larger",
            _ => {
                "free some space, mount a larger file system there, or move data with `dirs` in the inventory"
            }
        };
        (needed.saturating_add(reserve) > space.free_bytes)
            .then(|| Problem::new(Check::Disk, cause, remedy))
    };
    by_device.into_values().filter_map(shortage).collect()
}

/// The free space below which the kubelet evicts pods.
pub fn reserve(host: &Host) -> Reserve {
    let flag = host
        .kubelet_args
        .iter()
        .find(|(flag, _)| flag.as_str() == "eviction-hard");
    let merged = host
        .merges
        .iter()
        .filter_map(|merge| merge.kubelet.get("evictionHard")?.as_table());
    let thresholds: BTreeMap<&str, &str> = match flag {
        Some((_, list)) => list
            .0
            .split(',')
            .filter_map(|it| it.split_once('<'))
            .collect(),
        None if merged.clone().next().is_none() => {
            [("nodefs.available", EVICTION_THRESHOLD)].into()
        }
        None => merged
            .flatten()
            .filter_map(|(signal, level)| Some((&**signal, level.as_str()?)))
            .collect(),
    };
    let levels = || {
        ["nodefs.available", "imagefs.available"]
            .iter()
            .filter_map(|signal| thresholds.get(signal))
    };
    let percents = levels().filter_map(|level| level.strip_suffix('%')?.parse::<f64>().ok());
    Reserve {
        // Either end turns the threshold off.
        percent: percents.filter(|&it| it < 100.0).fold(0.0, f64::max),
        bytes: levels()
            .filter(|level| !level.ends_with('%'))
            .filter_map(|level| quantity(level))
            .max()
            .unwrap_or(0),
    }
}

/// The snapshots and copies of etcd's data that an upgrade or a restore makes.
fn etcd_copies<'a>(
    desired: &'a DesiredState,
    diff: &NodeDiff,
    store: &'a Path,
) -> Vec<(&'a Path, u64)> {
    let (node, etcd) = (diff.node, &*desired.settings.etcd_directory);
    let data = node.facts().etcd.clone().unwrap_or_default();
    let mut copies = Vec::new();
    if Change::of(desired, diff).control_plane {
        // kubeadm copies all of it to /etc/kubernetes/tmp.
        copies.push((Path::new("/etc"), data.total_bytes));
        let backup = data
            .database_bytes
            .filter(|_| desired.inventory.backups.directory.is_none());
        copies.extend(backup.map(|bytes| (store, bytes)));
    }
    let device = |path: &Path| {
        node.facts()
            .directories
            .iter()
            .find(|it| it.path == path)
            .map(|it| it.device)
    };
    if node.rejoins && device(store) != device(etcd) {
        copies.push((store, data.total_bytes));
    }
    if let Some(bytes) = desired.restored_bytes {
        copies.push((etcd, bytes));
        copies.extend(
            desired
                .init_node()
                .filter(|init_node| init_node.id() == node.id())
                .map(|_| (store, bytes)),
        );
    }
    copies
}

/// A pack is unpacked while the next one arrives. In a relay, a host may keep all until others have taken them.
fn store_bytes(desired: &DesiredState, diff: &NodeDiff) -> u64 {
    let at_once = if desired.inventory.relay.enabled {
        usize::MAX
    } else {
        2
    };
    let to_come = |blob: &Blob| {
        diff.findings
            .missing_blobs
            .get(&blob.digest)
            .map(|&arrived| blob.size.saturating_sub(arrived))
    };
    let mut packs: Vec<_> = diff.packs.iter().map(|pack| pack.compressed.size).collect();
    packs.sort();
    diff.artifacts
        .blobs()
        .iter()
        .filter_map(to_come)
        .chain(
            diff.patch_bases
                .iter()
                .filter(|it| to_come(&it.0).is_none())
                .map(|it| it.0.size),
        )
        .chain(packs.into_iter().rev().take(at_once))
        .sum()
}

fn program_bytes(diff: &NodeDiff) -> u64 {
    let files = diff
        .artifacts
        .generation
        .files
        .iter()
        .filter(|_| !diff.findings.programs_installed && !diff.findings.programs_staged);
    files
        .map(|file| {
            if file.path.starts_with("cni/") {
                2 * file.size
            } else {
                file.size
            }
        })
        .sum()
}

/// containerd keeps each layer twice: as it came, and unpacked.
fn image_bytes(diff: &NodeDiff) -> u64 {
    let images = diff.artifacts.images.iter().flat_map(|set| &set.images);
    let missing = images.filter(|image| {
        diff.findings
            .missing_images
            .iter()
            .any(|name| name == image.name() && !diff.findings.held_images.contains(name))
    });
    let blobs: BTreeSet<_> = missing.flat_map(|image| image.blobs()).collect();
    blobs.iter().map(|blob| 2 * blob.size).sum()
}
