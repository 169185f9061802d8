//! One machine: its files, its services and what kbundle keeps on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use kbundle_bundles::Digest;
use kbundle_protocol::{
    Content, Difference, Drift, HostFile, HostImage, Origin, Part, Peer, Pending, Receipt,
    RunRecord, Service, Share, StaticPod, Stored, SystemSettings, Unfinished, paths,
};

use crate::{Release, Result};

pub const KUBELET: &str = "kubelet.service";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

#[derive(Debug, Clone, PartialEq)]
pub enum File {
    Text(String),
    Link(PathBuf),
    Pod(StaticPod),
}

/// Which member of which etcd a data directory belongs to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct EtcdData {
    pub cluster: usize,
    pub member: u64,
}

/// Which of a host's certificates have expired.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Expired {
    /// The control plane's, on the disk.
    pub files: bool,
    /// Those that its components have read.
    pub in_use: bool,
    pub kubelet: bool,
}

#[derive(Clone)]
struct Checkpoint {
    receipt: Receipt,
    files: Vec<(PathBuf, Option<File>)>,
}

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub ip: IpAddr,
    pub is_on: bool,
    /// How often it has started again.
    pub boots: u32,

    /// With it, a worker runs lvscare where the bundle has one.
    pub has_ipvs: bool,
    /// By path, as bytes, which compare faster.
    pub files: BTreeMap<OsString, File>,
    pub receipt: Receipt,
    pub etcd: Option<EtcdData>,
    pub active: BTreeSet<String>,
    enabled: BTreeSet<String>,
    /// A kubelet registers its Node only once after it has started.
    pub(crate) has_registered: bool,
    pub(crate) blobs: BTreeSet<Digest>,
    pub(crate) bundles: BTreeMap<Digest, (String, Share)>,
    pub(crate) generations: BTreeMap<Digest, Release>,
    pub(crate) images: Vec<HostImage>,
    pub(crate) uploads: BTreeMap<Digest, Vec<u8>>,
    pub(crate) backups: BTreeMap<PathBuf, std::sync::Arc<[u8]>>,
    /// The address in its manifests.
    pub(crate) bound_ip: IpAddr,
    /// The etcd image in its store has no program that restores.
    pub lacks_etcd_tools: bool,
    /// The encryption that its API server has started with.
    pub(crate) providers: Vec<serde_json::Value>,
    pub(crate) runs: Vec<RunRecord>,
    /// What its agent has last written routes for.
    pub(crate) peers: std::sync::Arc<[Peer]>,
    /// How often each component has been restarted with the same manifest.
    pub(crate) restarts: BTreeMap<String, u32>,
    pub(crate) expired: Expired,
    pub(crate) renewal: Option<Pending>,
    /// The programs that it had before kbundle came.
    pub(crate) packaged: Option<Release>,
    checkpoints: BTreeMap<Unfinished, Checkpoint>,
}

impl Host {
    pub fn blank(name: &str, ip: IpAddr) -> Self {
        Self {
            name: name.to_owned(),
            ip,
            is_on: true,
            boots: 0,

            has_ipvs: false,
            files: BTreeMap::new(),
            receipt: Receipt::default(),
            etcd: None,
            active: BTreeSet::new(),
            enabled: BTreeSet::new(),
            has_registered: false,
            blobs: BTreeSet::new(),
            bundles: BTreeMap::new(),
            generations: BTreeMap::new(),
            images: Vec::new(),
            uploads: BTreeMap::new(),
            backups: BTreeMap::new(),
            bound_ip: ip,
            lacks_etcd_tools: false,
            providers: Vec::new(),
            runs: Vec::new(),
            peers: Default::default(),
            restarts: BTreeMap::new(),
            expired: Expired::default(),
            renewal: None,
            packaged: None,
            checkpoints: BTreeMap::new(),
        }
    }

    pub fn wipe(&mut self) {
        *self = Self::blank(&self.name, self.ip);
    }

    pub fn power_off(&mut self) {
        self.is_on = false;
        self.active.clear();
    }

    pub fn power_on(&mut self) {
        if !self.is_on {
            (self.is_on, self.has_registered, self.active) = (true, false, self.enabled.clone());
            self.expired.in_use = self.expired.files;
            self.boots += 1;
            self.read_keys();
        }
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.files.contains_key(path.as_ref().as_os_str())
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<&str> {
        match self.files.get(path.as_ref().as_os_str())? {
            File::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn write(&mut self, path: impl Into<PathBuf>, text: impl Into<String>) {
        self.files
            .insert(path.into().into(), File::Text(text.into()));
    }

    pub fn remove(&mut self, path: impl AsRef<Path>) {
        self.files.remove(path.as_ref().as_os_str());
    }

    pub fn pod(&self, component: &str) -> Option<&StaticPod> {
        static PATHS: LazyLock<[PathBuf; 4]> =
            LazyLock::new(|| paths::COMPONENTS.map(paths::manifest));
        let path = &PATHS[paths::COMPONENTS.iter().position(|it| *it == component)?];
        match self.files.get(path.as_os_str())? {
            File::Pod(pod) => Some(pod),
            _ => None,
        }
    }

    pub fn components(&self) -> impl Iterator<Item = (&'static str, &StaticPod)> {
        paths::COMPONENTS
            .into_iter()
            .filter_map(|name| Some((name, self.pod(name)?)))
    }

    /// That of the programs in use.
    pub fn release(&self) -> Option<Release> {
        let own = self
            .receipt
            .generation
            .and_then(|id| self.generations.get(&id));
        own.copied().or(self.packaged)
    }

    pub fn has_image(&self, name: &str) -> bool {
        self.images.iter().any(|image| image.answers_to(name))
    }

    pub fn kubelet_runs(&self) -> bool {
        let is_held_back = self.has(paths::ETCD_GUARD) && self.etcd.is_none();
        self.active.contains(KUBELET) && self.has(KUBELET_CONFIG) && !is_held_back
    }

    pub fn runs(&self, component: &str) -> bool {
        self.kubelet_runs()
            && self.bound_ip == self.ip
            && self
                .pod(component)
                .is_some_and(|pod| self.has_image(&pod.image))
    }

    /// The addresses that kbundle has set it up with.
    pub(crate) fn node_ips(&self) -> Vec<IpAddr> {
        let settings = self
            .text(paths::SYSTEM_SETTINGS)
            .and_then(|it| SystemSettings::parse(it.as_bytes()).ok());
        settings.map(|it| it.network.node_ips).unwrap_or_default()
    }

    /// Whether its kubelet is told to report an address that the host has lost.
    pub(crate) fn has_stale_ip(&self) -> bool {
        self.node_ip().is_some_and(|it| it != self.ip)
    }

    pub(crate) fn node_ip(&self) -> Option<IpAddr> {
        let mut words = self.text(paths::KUBELET_UNIT)?.split_whitespace();
        words.find_map(|it| it.strip_prefix("--node-ip=")?.parse().ok())
    }

    pub fn restart(&mut self, unit: &str) {
        self.active.insert(unit.to_owned());
        self.has_registered &= unit != KUBELET;
    }

    fn holds(&self, file: &HostFile) -> bool {
        match &file.content {
            Content::Text { text, .. } | Content::Edited(text) => {
                self.text(&file.path) == Some(text.expose())
            }
            Content::Link(target) => {
                matches!(self.files.get(file.path.as_os_str()), Some(File::Link(own)) if own == target)
            }
            Content::Hashed { digest, .. } => {
                self.text(&file.path).map(kbundle_bundles::Digest::of) == Some(*digest)
            }
            Content::Absent => !self.receipt.paths.contains_key(&file.path),
        }
    }

    pub(crate) fn drift(&self, part: &Part) -> Option<Drift> {
        let mut drift = Drift::default();
        for file in part.files.iter().filter(|file| !self.holds(file)) {
            let verb = match file.content {
                Content::Absent => Difference::Remove,
                _ if self.has(&file.path) => Difference::Change,
                _ => Difference::Create,
            };
            drift.differences.push(verb(file.path.clone()));
            drift.texts.extend(
                self.text(&file.path)
                    .filter(|_| matches!(file.content, Content::Text { .. }))
                    .map(|text| (file.path.clone(), text.to_owned().into())),
            );
        }
        if let Some(service @ Service { unit, .. }) = &part.service {
            if drift.differences.is_empty() && !self.receipt.has_loaded(part) {
                drift.differences.push(Difference::Restart(unit.clone()));
            }
            drift.restarts = self.active.contains(unit) && !drift.differences.is_empty();
            if drift.differences.is_empty()
                && self.receipt.must_run(service)
                && !self.active.contains(unit)
            {
                drift.differences.push(Difference::Start(unit.clone()));
            }
        }
        (!drift.differences.is_empty()).then_some(drift)
    }

    pub(crate) fn place(&mut self, files: &[HostFile]) {
        for HostFile { path, content } in files {
            let file = match content {
                Content::Text { text, .. } | Content::Edited(text) => {
                    File::Text(text.expose().to_owned())
                }
                Content::Link(target) => File::Link(target.clone()),
                Content::Hashed { .. } => panic!("{path:?} came without its text"),
                Content::Absent => {
                    self.release_path(path);
                    continue;
                }
            };
            self.receipt.paths.insert(path.clone(), Origin::Created);
            self.files.insert(path.into(), file);
        }
    }

    pub(crate) fn release_path(&mut self, path: &Path) {
        if self.receipt.paths.remove(path).is_some() {
            self.remove(path);
        }
    }

    pub(crate) fn configure(&mut self, part: &Part) {
        let restarts = self.drift(part).is_some_and(|drift| drift.restarts);
        self.place(&part.files);
        self.peers = Default::default();
        if let Some(service) = &part.service {
            self.enabled.insert(service.unit.clone());
            if restarts || (self.receipt.must_run(service) && !self.active.contains(&service.unit))
            {
                self.restart(&service.unit);
            }
            self.receipt.parts.insert(part.kind, part.digest());
        }
    }

    pub(crate) fn checkpoint(&mut self, change: Unfinished, paths: Vec<PathBuf>) {
        if !self.receipt.unfinished.contains(&change) {
            let files = paths
                .into_iter()
                .map(|path| (path.clone(), self.files.get(path.as_os_str()).cloned()))
                .collect();
            self.checkpoints.insert(
                change,
                Checkpoint {
                    receipt: self.receipt.clone(),
                    files,
                },
            );
            self.receipt.unfinished.insert(change);
        }
    }

    pub(crate) fn roll_back(&mut self, change: Unfinished, units: &[String]) -> Result<()> {
        let Checkpoint {
            receipt: before,
            files,
        } = self
            .checkpoints
            .get(&change)
            .cloned()
            .ok_or("the host has no checkpoint")?;
        let paths = Vec::from_iter(files.iter().map(|(path, _)| path.clone()));
        for (path, file) in files {
            match file {
                Some(file) => self.files.insert(path.into(), file),
                None => self.files.remove(path.as_os_str()),
            };
        }
        units.iter().for_each(|unit| self.restart(unit));
        self.read_keys();
        self.receipt.roll_back(change, before, &paths);
        Ok(())
    }

    pub(crate) fn end_change(&mut self, change: Unfinished) {
        self.receipt.unfinished.remove(&change);
        self.checkpoints.remove(&change);
    }

    /// Stops the kubelet, and removes what kubeadm wrote but for etcd's data.
    pub(crate) fn leave_cluster(&mut self) {
        self.active.remove(KUBELET);
        (self.expired, self.renewal) = Default::default();
        let manifests = paths::COMPONENTS.map(paths::manifest);
        manifests.iter().for_each(|path| self.remove(path));
        paths::kubeconfigs()
            .chain(paths::pki_files())
            .for_each(|path| self.remove(path));
        self.remove(KUBELET_CONFIG);
        self.release_path(paths::ETCD_GUARD.as_ref());
    }
}
