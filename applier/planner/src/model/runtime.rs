//! The container runtime that a node uses.

use std::path::PathBuf;

use kbundle_manifests::{
    Check,
    inventory::{CgroupDriver, Host, Inventory},
};
use kbundle_protocol::{DataDirs, Facts, Membership, OtherContainerd, paths};
use semver::Version;

use super::{
    data_dirs::{self, containerd_directory},
    host::ObservedHost,
};
use crate::problem::Problem;

/// The first whose CRI the supported kubelets speak, and whose `ctr` imports as kbundle needs.
const OLDEST_CONTAINERD: Version = Version::new(1, 6, 0);

#[derive(Debug, Clone)]
pub struct Runtime {
    pub kind: RuntimeKind,
    pub socket: PathBuf,
    pub root: PathBuf,
    pub cgroup_driver: CgroupDriver,
    pub snapshotter: Option<String>,
    pub cni_plugins: PathBuf,
    pub cni_config: PathBuf,
    /// What an adopted containerd calls its sandbox image. The bundle's gets that name too.
    pub sandbox_alias: Option<String>,
    /// The directories in which containerd looks for each registry's `hosts.toml`, in order.
    pub registry_hosts: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuntimeKind {
    /// containerd from the bundle.
    Bundled,
    /// containerd from the bundle, with the configuration that an adopted node had.
    Inherited,
    /// The host's own containerd. Its configuration stays as it is.
    Adopted,
    /// Any other. It must get its images from the site's registry.
    Named,
}

impl Runtime {
    fn bundled(host: &Host) -> Self {
        Self {
            kind: RuntimeKind::Bundled,
            socket: paths::CONTAINERD_SOCKET.into(),
            root: containerd_directory(host),
            cgroup_driver: host.cgroup_driver.unwrap_or(CgroupDriver::Systemd),
            snapshotter: None,
            cni_plugins: "/opt/cni/bin".into(),
            cni_config: paths::CNI_CONFIGS.into(),
            sandbox_alias: None,
            registry_hosts: vec![paths::REGISTRY_HOSTS.into()],
        }
    }

    /// Stands for one that was refused, so that the host's other checks still run.
    pub fn unusable(host: &Host) -> Self {
        Self {
            kind: RuntimeKind::Named,
            ..Self::bundled(host)
        }
    }

    pub fn of(host: &Host, facts: &Facts) -> Result<Self, Problem> {
        Self::as_member(host, facts, facts.receipt.membership.as_ref())
    }

    pub fn containerd(&self) -> kbundle_protocol::Containerd {
        kbundle_protocol::Containerd {
            socket: self.socket.clone(),
            snapshotter: self.snapshotter.clone(),
        }
    }

    /// The same, with a membership that the host has yet to get or to give up.
    pub fn as_member(
        host: &Host,
        facts: &Facts,
        membership: Option<&Membership>,
    ) -> Result<Self, Problem> {
        let bundled = Self::bundled(host);
        let adopted_config = membership.and_then(|it| it.adopted.as_ref());
        let is_inherited = adopted_config.is_some_and(|it| it.containerd_config);
        let found = match &facts.other_containerd {
            Some(other) => bundled.clone().adopting(other, host, is_inherited),
            None => Ok(bundled.clone().merging(host)),
        };
        let named = |socket: PathBuf| Self {
            kind: RuntimeKind::Named,
            socket,
            ..bundled.clone()
        };
        match (
            host.cri_socket
                .as_ref()
                .map(|socket| PathBuf::from(socket.as_str())),
            found,
        ) {
            (Some(socket), Ok(found)) if socket == found.socket => Ok(found),
            (Some(socket), Err(problem)) if socket == bundled.socket => Err(problem),
            (Some(socket), _) => Ok(named(socket)),
            (None, _) if !host.managed => Ok(named(bundled.socket.clone())),
            (None, found) => found,
        }
    }

    /// Follows the settings that `merge.containerd` moves.
    fn merging(self, host: &Host) -> Self {
        host.merges.iter().fold(self, |runtime, merge| {
            runtime.configured_by(&merge.containerd)
        })
    }

    fn configured_by(self, config: &toml::Table) -> Self {
        let text = |value: Option<&toml::Value>| {
            value?
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let cri = |path: &[&str]| cri_setting(config, path);
        // Version 4 of the configuration has moved it into a plugin.
        let grpc = config
            .get("plugins")
            .and_then(|it| it.get("io.containerd.server.v1.grpc"))
            .or(config.get("grpc"));
        let plugins =
            text(cri(&["cni", "bin_dir"])).or_else(|| text(cri(&["cni", "bin_dirs"])?.get(0)));
        let systemd = cri(&["containerd", "runtimes", "runc", "options", "SystemdCgroup"])
            .and_then(toml::Value::as_bool);
        Self {
            socket: text(grpc.and_then(|grpc| grpc.get("address")))
                .map_or(self.socket, PathBuf::from),
            root: text(config.get("root")).map_or(self.root, PathBuf::from),
            snapshotter: text(cri(&["containerd", "snapshotter"]))
                .or(text(cri(&["snapshotter"])))
                .or(self.snapshotter),
            cni_plugins: plugins.map_or(self.cni_plugins, PathBuf::from),
            cni_config: text(cri(&["cni", "conf_dir"])).map_or(self.cni_config, PathBuf::from),
            sandbox_alias: text(cri(&["sandbox_image"]))
                .or(text(cri(&["pinned_images", "sandbox"])))
                .or(self.sandbox_alias),
            cgroup_driver: match systemd {
                Some(true) => CgroupDriver::Systemd,
                Some(false) => CgroupDriver::Cgroupfs,
                None => self.cgroup_driver,
            },
            registry_hosts: match cri(&["registry", "config_path"]).and_then(toml::Value::as_str) {
                Some(list) => list
                    .split(':')
                    .filter(|it| !it.is_empty())
                    .map(PathBuf::from)
                    .collect(),
                None => self.registry_hosts,
            },
            kind: self.kind,
        }
    }

    fn adopting(
        self,
        other: &OtherContainerd,
        host: &Host,
        is_inherited: bool,
    ) -> Result<Self, Problem> {
        let refuse = |cause: &str, remedy: &str| {
            let cause = format!("it has a containerd of its own, {cause}");
            Err(Problem::new(
                Check::Runtime,
                cause,
                format!("{remedy}, or uninstall it so that the bundle's is used"),
            ))
        };
        let version = containerd_version(other);
        let Ok(config) = other.config.expose().parse::<toml::Table>() else {
            return refuse(
                "whose configuration cannot be read",
                "see what `containerd config dump` says",
            );
        };
        let disabled = config
            .get("disabled_plugins")
            .and_then(toml::Value::as_array);
        let is_cri = |name: &str| name.split('.').any(|part| part == "cri");
        let sets_containerd = host.dirs.containerd.is_some()
            || host.merges.iter().any(|merge| !merge.containerd.is_empty());
        if version.is_none_or(|version| version < OLDEST_CONTAINERD) {
            refuse(&format!("older than {OLDEST_CONTAINERD}"), "upgrade it")
        } else if disabled
            .into_iter()
            .flatten()
            .filter_map(toml::Value::as_str)
            .any(is_cri)
        {
            refuse(
                "with the CRI plugin off",
                "remove \"cri\" from disabled_plugins in /etc/containerd/config.toml and restart it",
            )
        } else if !other.running && !is_inherited {
            refuse(
                "which is not running",
                "run `systemctl enable --now containerd`",
            )
        } else if sets_containerd {
            refuse(
                "whose configuration kbundle leaves alone",
                "drop dirs.containerd and merge.containerd for this host",
            )
        } else {
            let mut found = Self {
                kind: if is_inherited {
                    RuntimeKind::Inherited
                } else {
                    RuntimeKind::Adopted
                },
                registry_hosts: Vec::new(),
                cgroup_driver: CgroupDriver::Cgroupfs,
                ..self
            }
            .configured_by(&config);
            // From 2.1 on, pulls take a list of directories for one that does not exist.
            if found.registry_hosts.len() > 1
                && containerd_version(other) >= Some(Version::new(2, 1, 0))
            {
                found.registry_hosts.clear();
            }
            Ok(Self {
                socket: other.address.clone().unwrap_or(found.socket),
                root: other.root.clone().unwrap_or(found.root),
                ..found
            })
        }
    }

    /// Whether it is a containerd whose configuration is the site's.
    pub fn is_the_sites(&self) -> bool {
        matches!(self.kind, RuntimeKind::Adopted | RuntimeKind::Inherited)
    }

    pub fn endpoint(&self) -> String {
        format!("unix://{}", self.socket.display())
    }
}

pub fn containerd_version(other: &OtherContainerd) -> Option<Version> {
    other.version.split_whitespace().find_map(|word| {
        let mut numbers = word
            .trim_start_matches('v')
            .split(|c: char| !c.is_ascii_digit())
            .map(|number| number.parse().ok());
        Some(Version::new(
            numbers.next()??,
            numbers.next()??,
            numbers.next().flatten().unwrap_or(0),
        ))
    })
}

/// containerd 2 split the CRI plugin's settings over two plugins.
pub fn cri_setting<'a>(config: &'a toml::Table, path: &[&str]) -> Option<&'a toml::Value> {
    [
        "io.containerd.cri.v1.runtime",
        "io.containerd.cri.v1.images",
        "io.containerd.grpc.v1.cri",
    ]
    .into_iter()
    .find_map(|plugin| {
        path.iter()
            .try_fold(config.get("plugins")?.get(plugin)?, |table, key| {
                table.get(key)
            })
    })
}

/// Where a host keeps a node's state.
pub fn data_dirs_of(
    ObservedHost {
        config: host,
        facts,
        ..
    }: &ObservedHost,
    inventory: &Inventory,
) -> DataDirs {
    // A runtime that no longer passes the checks is no reason to keep a node.
    let (cri_socket, containerd) = match Runtime::of(host, facts) {
        Ok(runtime) => (runtime.socket, runtime.root),
        Err(_) => (paths::CONTAINERD_SOCKET.into(), containerd_directory(host)),
    };
    DataDirs {
        cri_socket,
        containerd,
        kubelet: data_dirs::kubelet_directory(host),
        etcd: data_dirs::etcd_directory(&inventory.cluster),
    }
}
