//! What kbundle did to a host, so that it resumes and undoes only its own work.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use kbundle_bundles::Digest;
use serde::{Deserialize, Serialize};

use crate::{Part, PartKind, Run, Service, Unfinished};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Receipt {
    /// The bundle that the current generation came from.
    pub bundle: Option<Digest>,
    /// The bundles that it ran before and still keeps, the latest first.
    pub earlier: Vec<Digest>,
    /// The generation whose installation ran to its end.
    pub generation: Option<Digest>,
    /// Every file, link and directory that kbundle put outside its own directories.
    pub paths: BTreeMap<PathBuf, Origin>,
    /// Each part's digest, noted once its service runs with it.
    pub parts: BTreeMap<PartKind, Digest>,
    pub membership: Option<Membership>,
    /// Digests of the inventory's settings that this control plane runs with, by what they touch.
    pub settings: BTreeMap<String, Digest>,
    pub unfinished: BTreeSet<Unfinished>,
    /// Those of `paths` that are a bundle's files.
    pub files: BTreeSet<PathBuf>,
    /// The site's files that have lines of kbundle's. They are not among `paths`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub edited: BTreeSet<PathBuf>,
    /// The bundles' hooks that have run here, each by its moment and content.
    pub hooks: BTreeSet<Digest>,
    /// The node has passed the probe since it last changed.
    pub proven: bool,
    /// It stands for one that was lost, so `paths` may lack some.
    pub rebuilt: bool,
    /// While a restore has the cluster stopped: the snapshot that holds all that it had, if one does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_snapshot: Option<Digest>,
    /// On a control plane, the cluster's allowed signers. Each change has a higher number, since a backup or
    /// another host may have older ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signers: Option<(u32, String)>,
}

impl Receipt {
    /// Whether the host runs this bundle, or has run it and still keeps it.
    pub fn has_run(&self, bundle: Digest) -> bool {
        self.bundle == Some(bundle) || self.earlier.contains(&bundle)
    }

    /// Whether the part's service has started with these files. The routes are also rewritten by the service itself.
    pub fn has_loaded(&self, part: &Part) -> bool {
        self.parts
            .get(&part.kind)
            .is_some_and(|noted| part.kind == PartKind::PodRoutes || *noted == part.digest())
    }

    /// Whether a service should be running on this host.
    pub fn must_run(&self, service: &Service) -> bool {
        match service.run {
            Run::Always | Run::Upkeep => true,
            Run::OnceJoined => self
                .membership
                .as_ref()
                .is_some_and(|it| it.stage == Stage::Done),
            Run::AtBoot | Run::Sites => false,
        }
    }

    /// Notes how far the host has come into its cluster.
    pub fn record(&mut self, membership: Membership) {
        if membership.stage == Stage::Done {
            self.unfinished.remove(&Unfinished::Rejoin);
        }
        self.membership = Some(membership);
    }

    /// Takes back what `change` did since `before`, once these paths are as they were then.
    pub fn roll_back(&mut self, change: Unfinished, before: Self, paths: &[PathBuf]) {
        for path in paths {
            match before.paths.get(path) {
                Some(origin) => self.paths.insert(path.clone(), origin.clone()),
                None => self.paths.remove(path),
            };
        }
        // No checkpoint holds these, which another command may have changed since.
        let later = [
            PartKind::Maintenance,
            PartKind::PodRoutes,
            PartKind::Registry,
            PartKind::Vip,
        ]
        .map(|kind| self.parts.remove_entry(&kind));
        match change {
            Unfinished::Containerd | Unfinished::Kubelet => self.parts = before.parts,
            Unfinished::Files => self.files = before.files,
            Unfinished::Settings => self.proven = false,
            _ => {
                *self = Self {
                    paths: std::mem::take(&mut self.paths),
                    unfinished: std::mem::take(&mut self.unfinished),
                    settings: std::mem::take(&mut self.settings),
                    signers: self.signers.take(),
                    edited: std::mem::take(&mut self.edited),
                    proven: false,
                    ..before
                }
            }
        }
        self.parts.extend(later.into_iter().flatten());
    }

    /// Notes that the host has left its cluster, to enter it again. What was unfinished there has ended with it.
    pub fn set_aside(&mut self) {
        self.membership = None;
        self.unfinished = [Unfinished::Rejoin].into();
    }
}

/// What a bundle means on one host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub generation: Digest,
    pub blobs: BTreeSet<Digest>,
    pub images: BTreeSet<String>,
    /// The blobs that its delta's patches need. They stay as long as it does, for later deltas on the same base.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub patch_bases: BTreeSet<Digest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Created,
    /// Something was there before. It is kept at this path.
    Replaced(PathBuf),
}

/// How the host entered its cluster, and how far it got.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Membership {
    /// Empty in a receipt that was rebuilt, until the node has passed the probe.
    pub cluster: String,
    /// Tells clusters apart that share a name or a CA.
    #[serde(default)]
    pub cluster_id: Option<Digest>,
    pub node: String,
    pub entry: Entry,
    pub stage: Stage,
    /// It was in its cluster before kbundle came.
    #[serde(default)]
    pub adopted: Option<AdoptedConfig>,
}

impl Membership {
    pub fn cluster_name(&self) -> Option<&str> {
        Some(&*self.cluster).filter(|name| !name.is_empty())
    }
}

/// What an adopted node keeps of its former set-up.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct AdoptedConfig {
    /// The bundle's containerd runs with the host's configuration. Otherwise the host's runtime stays.
    pub containerd_config: bool,
    /// Those that kubeadm's packages do not set.
    pub kubelet_flags: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    Init,
    ControlPlaneJoin,
    WorkerJoin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// No etcd has run here, so what kubeadm wrote can be made again.
    Started,
    /// Certificates are on disk and etcd may hold data: from here on the only way is forward.
    Prepared,
    Done,
}

/// A line of the host's record of the runs that changed it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RunRecord {
    pub command: String,
    pub who: String,
    /// RFC 3339, by the operator's clock.
    pub started: String,
    pub ended: Option<String>,
    pub bundle: Option<Digest>,
    pub plan: Digest,
    pub result: RunResult,
}

/// For this host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RunResult {
    /// Still running, or cut off.
    Unfinished,
    Succeeded,
    Failed,
}
