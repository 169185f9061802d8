//! Rebuilds a lost receipt from what the host shows. It claims only what is plainly kbundle's.
//!
//! What cannot be seen is left empty, so the next `apply` restarts services and runs hooks again, with consent.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Result;
use kbundle_bundles::Digest;
use kbundle_protocol::{
    AdoptedConfig, Entry, HEADER, Membership, Origin, Receipt, Stage, edits, paths,
};
use serde_json::{Map, Value};

use super::runs;
use crate::{
    host::{files, unit_file},
    store::Store,
};

/// Others have files in these too.
const SHARED_DIRECTORIES: [&str; 8] = [
    "/etc/NetworkManager/conf.d",
    paths::CNI_CONFIGS,
    "/etc/containerd",
    paths::MANIFESTS,
    "/etc/modules-load.d",
    "/etc/sysctl.d",
    "/etc/systemd/system",
    paths::COMMANDS,
];
const UPSTREAM_NAMES: [&str; 5] = [
    "10-kubeadm.conf",
    "config.toml",
    "containerd.service",
    "hosts.toml",
    "kubelet.service",
];
/// These have no header.
const JSON_FILES: [&str; 2] = [paths::POD_NETWORK_CONFIG, "kbundle-lvscare.yaml"];
const PLUGINS: &str = "/opt/cni/bin";

/// Where the copy lies of what stood at a path before kbundle wrote it.
pub fn copy_of(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().display();
    let unique = Digest::of(path.as_os_str().as_encoded_bytes()).short();
    Path::new(paths::STATE).join(format!("replaced/{unique}-{name}"))
}

pub fn receipt() -> Result<Receipt> {
    let Ok(in_use) = fs::read_link(paths::CURRENT) else {
        return Ok(Receipt::default());
    };
    let mut paths = own_paths();
    let command = |unit: &str| match paths.contains_key(Path::new(unit)) {
        true => unit_file::command(&fs::read_to_string(unit).unwrap_or_default()),
        false => Vec::new(),
    };
    let store = Store::at(
        command(paths::IMAGES_UNIT)
            .get(2)
            .map_or(paths::STATE, String::as_str)
            .into(),
    );
    let mut candidates = Vec::new();
    for bundle in store.bundles() {
        let share = store
            .share(bundle)?
            .filter(|it| in_use.ends_with(it.generation.short()));
        candidates.extend(share.map(|it| (bundle, it.generation)));
    }
    // Of several with these programs, one may only have been staged, and must not count as having run.
    let applied = runs::read()?
        .into_iter()
        .rev()
        .filter(|run| run.command != "stage");
    let bundle = match candidates[..] {
        [(only, _)] => Some(only),
        _ => applied
            .filter_map(|run| run.bundle)
            .find(|id| candidates.iter().any(|it| it.0 == *id)),
    };
    let is_edited =
        |path: &PathBuf| fs::read_to_string(path).is_ok_and(|text| edits::undone(&text) != text);
    let membership = membership(&command(paths::KUBELET_UNIT), &paths);
    // An adopted cluster's key is the site's.
    let key = PathBuf::from(paths::ENCRYPTION_CONFIG);
    if key.exists() && membership.as_ref().is_some_and(|it| it.adopted.is_none()) {
        paths.extend(key.ancestors().take(2).map(|path| origin(path.to_owned())));
    }
    Ok(Receipt {
        bundle,
        rebuilt: true,
        edited: tree("/etc/containerd".as_ref())
            .into_iter()
            .filter(is_edited)
            .collect(),
        generation: candidates.first().map(|it| it.1),
        membership,
        paths,
        ..Receipt::default()
    })
}

/// The cluster's name and ID are the operator's to fill in.
fn membership(kubelet: &[String], own: &BTreeMap<PathBuf, Origin>) -> Option<Membership> {
    let node = kubelet
        .iter()
        .find_map(|flag| flag.strip_prefix("--hostname-override="))?;
    let is_own = |path: &str| own.contains_key(Path::new(path));
    // Only an adopted kubelet is left its own cgroup driver and resolver.
    let config: Option<Map<String, Value>> = fs::read(paths::KUBELET_CONFIG)
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok());
    let is_adopted = config
        .is_some_and(|it| !(it.contains_key("cgroupDriver") && it.contains_key("resolvConf")));
    let further_flags = kubelet
        .iter()
        .skip_while(|flag| !flag.starts_with("--node-ip="))
        .skip(1);
    let adopted = AdoptedConfig {
        containerd_config: is_own(paths::CONTAINERD_UNIT) && !is_own(paths::CONTAINERD_CONFIG),
        kubelet_flags: further_flags
            .filter(|word| word.starts_with('-'))
            .cloned()
            .collect(),
    };
    let has_joined = Path::new(paths::KUBERNETES).join("kubelet.conf").exists();
    has_joined.then(|| Membership {
        cluster: String::new(),
        cluster_id: None,
        node: node.to_owned(),
        entry: match Path::new(paths::SERVICE_ACCOUNT_KEY).exists() {
            true => Entry::ControlPlaneJoin,
            false => Entry::WorkerJoin,
        },
        stage: Stage::Done,
        adopted: is_adopted.then_some(adopted),
    })
}

fn own_paths() -> BTreeMap<PathBuf, Origin> {
    let leads_to =
        |path: &Path, target: &str| path.read_link().is_ok_and(|it| it.starts_with(target));
    let is_marked = |path: &PathBuf| {
        (has_own_name(path) && has_header(path))
            || JSON_FILES.contains(&files::name_of(path))
            || leads_to(path, paths::CURRENT)
    };
    let mut own = Vec::from_iter(
        SHARED_DIRECTORIES
            .iter()
            .flat_map(|it| tree(it.as_ref()))
            .filter(is_marked),
    );
    own.extend(
        tree(paths::CONFIG.as_ref())
            .into_iter()
            .filter(|path| !path.is_dir()),
    );
    own.push(paths::MANIFESTS_KEEPER.into());
    own.extend(
        paths::FIREWALLD_POLICIES
            .into_iter()
            .chain([paths::FAPOLICYD_RULES])
            .map(PathBuf::from),
    );
    own.extend(
        leads_to(paths::ROOT_KUBECONFIG.as_ref(), paths::ADMIN_KUBECONFIG)
            .then(|| paths::ROOT_KUBECONFIG.into()),
    );
    own.extend(own_plugins());
    own.retain(|path| files::occupied(path));
    // These go only once they are empty.
    let is_made_for_them = |directory: &&Path| {
        directory.starts_with(paths::CONFIG) || files::name_of(directory).ends_with(".service.d")
    };
    let directories = Vec::from_iter(
        own.iter()
            .flat_map(|path| path.ancestors().skip(1).take_while(is_made_for_them))
            .map(Path::to_owned),
    );
    own.into_iter().chain(directories).map(origin).collect()
}

fn origin(path: PathBuf) -> (PathBuf, Origin) {
    match copy_of(&path) {
        copy if files::occupied(&copy) => (path, Origin::Replaced(copy)),
        _ => (path, Origin::Created),
    }
}

/// A copy that someone has made of such a file has its header too.
fn has_own_name(path: &Path) -> bool {
    let name = files::name_of(path);
    let is_branded =
        name.contains("kbundle") && [".conf", ".service"].iter().any(|it| name.ends_with(it));
    is_branded || UPSTREAM_NAMES.contains(&name)
}

/// A plugin that the host came with is older than every generation.
fn own_plugins() -> Vec<PathBuf> {
    let written = |path: &Path| path.metadata().and_then(|it| it.modified()).ok();
    let is_a_copy = |copy: &PathBuf| {
        let original = Path::new(paths::CURRENT)
            .join("cni")
            .join(files::name_of(copy));
        original.exists()
            && written(copy) >= written(&original)
            && fs::read(copy).ok() == fs::read(original).ok()
    };
    files::entries(PLUGINS.as_ref())
        .into_iter()
        .filter(is_a_copy)
        .collect()
}

fn has_header(path: &Path) -> bool {
    let mut start = [0; HEADER.len()];
    let is_file = path.symlink_metadata().is_ok_and(|it| it.is_file());
    is_file
        && File::open(path)
            .and_then(|mut file| file.read_exact(&mut start))
            .is_ok()
        && start == HEADER.as_bytes()
}

/// All below a directory. Links are not followed.
fn tree(directory: &Path) -> Vec<PathBuf> {
    let below = |path: PathBuf| match path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        true => [tree(&path), vec![path]].concat(),
        false => vec![path],
    };
    files::entries(directory)
        .into_iter()
        .flat_map(below)
        .collect()
}
