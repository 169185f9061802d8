//! Whether a host's file systems can take what the run writes.

use std::{collections::BTreeMap, path::Path};

use kbundle_bundles::Blob;
use kbundle_protocol::{Directory, Stage, paths};

use crate::{
    Problem, megabytes, places,
    site::{Site, Standing},
    survey::Surveyed,
};

/// etcd sets aside two log files of 64 MB as it starts.
const ETCD_BYTES: u64 = 200_000_000;
/// Below this share of free space, the kubelet's defaults evict pods.
const EVICTION_PERCENT: u64 = 15;

pub fn check(site: &Site, surveyed: &Surveyed, installing: bool) -> Vec<Problem> {
    let node = surveyed.node;
    let find = |path: &Path| {
        node.facts
            .directories
            .iter()
            .find(|directory| directory.path == path)
    };
    let (store, kubelet) = (
        places::store_directory(node.host),
        places::kubelet_directory(node.host),
    );
    let entering = installing && node.standing != Standing::Member;
    let new_etcd = (node.is_control_plane() || site.is_in_etcd(node))
        && matches!(
            node.standing,
            Standing::Fresh | Standing::Unfinished(_, Stage::Started)
        );

    let mut writes = vec![(&*store, store_bytes(site, surveyed))];
    if installing {
        writes.extend([
            (Path::new(paths::PROGRAMS), program_bytes(surveyed)),
            (&*node.runtime.root, image_bytes(surveyed)),
        ]);
    }
    if entering {
        writes.extend(
            [&*kubelet, Path::new("/etc"), Path::new("/usr/local/bin")].map(|path| (path, 100_000)),
        );
        writes.extend(new_etcd.then_some((&*site.settings.etcd_directory, ETCD_BYTES)));
    }
    let mut problems = Vec::new();
    let mut by_device: BTreeMap<u64, Vec<(&Directory, u64)>> = BTreeMap::new();
    for (directory, bytes) in writes
        .into_iter()
        .filter(|&(_, bytes)| bytes > 0)
        .filter_map(|(path, bytes)| Some((find(path)?, bytes)))
    {
        let runs_programs =
            directory.path == Path::new(paths::PROGRAMS) || directory.path == node.runtime.root;
        // Under the CIS profile, an earlier life as a control plane has given it to the user `etcd`.
        let is_etcds_own =
            crate::render::cis::is_on(site) && directory.path == site.settings.etcd_directory;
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
                "directories",
                format!("{} {flaw}", directory.path.display()),
                remedy,
            )
        }));
        by_device
            .entry(directory.device)
            .or_default()
            .push((directory, bytes));
    }

    let own_thresholds = node
        .host
        .merges
        .iter()
        .any(|merge| merge.kubelet.contains_key("evictionHard"))
        || node
            .host
            .kubelet_args
            .keys()
            .any(|flag| flag.as_str() == "eviction-hard");
    for writes in by_device.values() {
        let space = writes[0].0;
        let watched = entering
            && !own_thresholds
            && writes
                .iter()
                .any(|(it, _)| it.path == kubelet || it.path == node.runtime.root);
        let reserve = if watched {
            space.total_bytes / 100 * EVICTION_PERCENT
        } else {
            0
        };
        let needed: u64 = writes.iter().map(|(_, bytes)| bytes).sum();
        if needed + reserve > space.free_bytes {
            let paths: Vec<_> = writes
                .iter()
                .map(|(directory, _)| directory.path.to_string_lossy())
                .collect();
            let mut cause = format!(
                "the file system of {} has {} free, and needs {}",
                paths.join(", "),
                megabytes(space.free_bytes),
                megabytes(needed)
            );
            if watched {
                cause += &format!(
                    ", plus the {} ({EVICTION_PERCENT}%) below which the kubelet evicts pods",
                    megabytes(reserve)
                );
            }
            problems.push(Problem::new(
                "disk",
                cause,
                "free some space, mount a larger file system there, or move data with `dirs` in the inventory",
            ));
        }
    }

    let has_data =
        find(&site.settings.etcd_directory).is_some_and(|directory| directory.has_content);
    if installing && new_etcd && has_data {
        let cause = format!(
            "{} is not empty, and may hold another cluster's data",
            site.settings.etcd_directory.display()
        );
        problems.push(Problem::new(
            "etcd-data",
            cause,
            "kbundle never deletes it: move it away, or empty it",
        ));
    } else if installing && new_etcd && find(&site.settings.etcd_directory).is_none() {
        let cause = format!(
            "the cluster keeps etcd's data in {}",
            site.settings.etcd_directory.display()
        );
        problems.push(Problem::new(
            "etcd-data",
            cause,
            "set data-dir under [cluster.etcd] to that, so that it can be checked",
        ));
    }
    problems
}

/// A pack is unpacked while the next one arrives. In a relay, a host may keep all until others have taken them.
fn store_bytes(site: &Site, surveyed: &Surveyed) -> u64 {
    let at_once = if site.inventory.relay.enabled {
        usize::MAX
    } else {
        2
    };
    let to_come = |blob: &Blob| {
        surveyed
            .findings
            .missing_blobs
            .get(&blob.digest)
            .map(|&arrived| blob.size.saturating_sub(arrived))
    };
    let mut packs: Vec<_> = surveyed
        .packs
        .iter()
        .map(|pack| pack.compressed.size)
        .collect();
    packs.sort();
    surveyed
        .artifacts
        .blobs()
        .iter()
        .filter_map(to_come)
        .chain(packs.into_iter().rev().take(at_once))
        .sum()
}

fn program_bytes(surveyed: &Surveyed) -> u64 {
    let files = surveyed
        .artifacts
        .generation
        .files
        .iter()
        .filter(|_| !surveyed.findings.programs_installed);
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
fn image_bytes(surveyed: &Surveyed) -> u64 {
    let images = surveyed.artifacts.images.iter().flat_map(|set| &set.images);
    let missing = images.filter(|image| {
        surveyed
            .findings
            .missing_images
            .iter()
            .any(|name| name == image.name())
    });
    let blobs: std::collections::BTreeSet<_> = missing.flat_map(|image| image.blobs()).collect();
    blobs.iter().map(|blob| 2 * blob.size).sum()
}
