//! The units in which a host is configured.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use kbundle_bundles::{Digest, InstalledFile};
use serde::{Deserialize, Serialize, Serializer};

use crate::{Secret, Unfinished, paths, secret::sealing};

/// How each text file of kbundle's begins, where its format has comments.
pub const HEADER: &str =
    "# Written by kbundle. The next `kbundle apply` undoes changes made here.\n";

/// Names a part. Receipts store these names, and steps have them.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PartKind {
    ApiName,
    Containerd,
    Fapolicyd,
    Firewalld,
    ImageRestore,
    Kubelet,
    Maintenance,
    MountedFiles,
    Mounts,
    PodNetwork,
    PodRoutes,
    Registry,
    /// The site's own files for registries, which get the node's as their first host.
    RegistryHosts,
    /// The setting by which the host's own containerd finds the registry.
    RegistryPath,
    RootKubeconfig,
    System,
    Vip,
}

impl PartKind {
    /// The change that a member goes through for a part whose service runs its pods.
    pub fn restart(self) -> Option<Unfinished> {
        match self {
            Self::Containerd | Self::RegistryPath => Some(Unfinished::Containerd),
            Self::Kubelet => Some(Unfinished::Kubelet),
            _ => None,
        }
    }
}

/// Files that belong together, and the service that reads them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub kind: PartKind,
    pub files: Vec<HostFile>,
    pub service: Option<Service>,
}

impl Part {
    /// The part as a survey needs it. The routes name every other node, so only their digests are sent.
    pub fn for_survey(&self) -> Self {
        let brief = |file: &HostFile| HostFile {
            path: file.path.clone(),
            content: match &file.content {
                Content::Text { text, mode } if self.kind == PartKind::PodRoutes => {
                    Content::Hashed {
                        digest: Digest::of(text.expose()),
                        mode: *mode,
                    }
                }
                other => other.clone(),
            },
        };
        Self {
            kind: self.kind,
            files: self.files.iter().map(brief).collect(),
            service: self.service.clone(),
        }
    }

    pub fn digest(&self) -> Digest {
        // Neither a further file that must be absent nor a change of the site's own is a reason to restart.
        let present = Vec::from_iter(
            self.files
                .iter()
                .filter(|file| !matches!(file.content, Content::Absent | Content::Edited(_))),
        );
        Digest::of(serde_json::to_vec(&present).expect("its paths are text"))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostFile {
    pub path: PathBuf,
    #[serde(serialize_with = "readable_if_public")]
    pub content: Content,
}

/// What anyone on the host may read is no secret, and a site's audit may want to see it.
fn readable_if_public<S: Serializer>(content: &Content, serializer: S) -> Result<S::Ok, S::Error> {
    match content {
        Content::Text { mode, .. } if mode & 0o004 != 0 => {
            sealing::with_keys(None, || content.serialize(serializer))
        }
        _ => content.serialize(serializer),
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Text {
        text: Secret,
        mode: u32,
    },
    /// A file that stays the site's, with lines that [`crate::edits`] has marked.
    Edited(Secret),
    Link(PathBuf),
    /// Stands for a long text in a survey. It cannot be placed.
    Hashed {
        digest: Digest,
        mode: u32,
    },
    /// Removed if kbundle put it there.
    Absent,
}

impl HostFile {
    pub fn public(path: impl Into<PathBuf>, text: String) -> Self {
        Self {
            path: path.into(),
            content: Content::Text {
                text: text.into(),
                mode: 0o644,
            },
        }
    }

    pub fn private(path: impl Into<PathBuf>, text: String) -> Self {
        Self {
            path: path.into(),
            content: Content::Text {
                text: text.into(),
                mode: 0o600,
            },
        }
    }

    pub fn link(path: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            content: Content::Link(target.into()),
        }
    }

    pub fn edited(path: impl Into<PathBuf>, text: String) -> Self {
        Self {
            path: path.into(),
            content: Content::Edited(text.into()),
        }
    }

    pub fn absent(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            content: Content::Absent,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub unit: String,
    pub run: Run,
}

/// When an enabled service runs.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Run {
    Always,
    /// Always, and the kernel must show what the agent's upkeep files ask for.
    Upkeep,
    /// kubeadm starts it.
    OnceJoined,
    AtBoot,
    /// When the site wants it to. It is only told to read its files again.
    Sites,
}

/// How a host differs from a part.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    pub differences: Vec<Difference>,
    /// Files in the way that are not kbundle's.
    pub foreign: Vec<PathBuf>,
    /// What the files that differ hold now.
    pub texts: BTreeMap<PathBuf, Secret>,
    /// Whether mending it restarts a running service.
    pub restarts: bool,
}

/// The programs that a host runs, switched as one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub files: Vec<InstalledFile>,
    /// The programs that get a link in `/usr/local/bin`.
    pub commands: Vec<String>,
    /// Where the runtime looks for CNI plugins.
    pub cni_directory: PathBuf,
}

impl Generation {
    /// Each command's link, and its target.
    pub fn links(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let link = |name| {
            (
                Path::new(paths::COMMANDS).join(name),
                Path::new(paths::CURRENT).join("bin").join(name),
            )
        };
        self.commands.iter().map(link)
    }

    /// Plugins are copies, because network add-ons overwrite them from containers where a link would dangle.
    pub fn plugins(&self) -> impl Iterator<Item = (PathBuf, &InstalledFile)> {
        let place =
            |file: &InstalledFile| Some(self.cni_directory.join(file.path.strip_prefix("cni/")?));
        self.files
            .iter()
            .filter_map(move |file| Some((place(file)?, file)))
    }

    pub fn id(&self) -> Digest {
        let line = |file: &InstalledFile| format!("{} {}\n", file.digest, file.path);
        Digest::of(self.files.iter().map(line).collect::<String>())
    }
}

impl Drift {
    /// What mending it takes, line by line.
    pub fn describe(&self) -> Vec<String> {
        self.differences.iter().map(ToString::to_string).collect()
    }
}

/// One thing that a host must do to have a part as it should be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Difference {
    Create(PathBuf),
    Change(PathBuf),
    Remove(PathBuf),
    /// These three name a unit.
    Restart(String),
    Enable(String),
    Start(String),
    /// A route, a rule or a setting of the kernel, in words.
    Kernel(String),
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(path) => write!(f, "create {}", path.display()),
            Self::Change(path) => write!(f, "change {}", path.display()),
            Self::Remove(path) => write!(f, "remove {}", path.display()),
            Self::Restart(unit) => write!(f, "restart {unit}"),
            Self::Enable(unit) => write!(f, "enable {unit}"),
            Self::Start(unit) => write!(f, "start {unit}"),
            Self::Kernel(words) => f.write_str(words),
        }
    }
}
