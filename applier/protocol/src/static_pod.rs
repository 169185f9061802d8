//! What a control plane's manifest says.

use std::path::{Path, PathBuf};

use kbundle_bundles::Digest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StaticPod {
    pub image: String,
    /// In order. One may stand more than once.
    pub flags: Vec<Flag>,
    pub mounts: Vec<Mount>,
    /// Digests of its variables, resources and probes, by names such as `env.GOGC`, `limits.memory` and `livenessProbe`.
    pub tuning: Vec<Flag>,
}

/// Spelt as in kubeadm's `extraArgs`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Flag {
    pub name: String,
    pub value: String,
}

/// Spelt as in kubeadm's `extraVolumes`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub name: String,
    pub host_path: PathBuf,
    pub mount_path: PathBuf,
    pub read_only: bool,
    pub path_type: String,
}

impl StaticPod {
    /// `None` for an object that runs no image.
    pub fn of(pod: &Value) -> Option<Self> {
        let container = &pod["spec"]["containers"][0];
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let words = [items(&container["command"]), items(&container["args"])].concat();
        let mut words = words.iter().filter_map(Value::as_str).peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            if word.starts_with('-') {
                let flag = word.trim_start_matches('-');
                let (name, value) = flag.split_once('=').unwrap_or_else(|| {
                    (
                        flag,
                        words
                            .next_if(|next| !next.starts_with('-'))
                            .unwrap_or("true"),
                    )
                });
                flags.push(Flag {
                    name: name.to_owned(),
                    value: value.to_owned(),
                });
            }
        }
        let volumes = items(&pod["spec"]["volumes"]);
        let mount = |mount: &Value| {
            let source = &volumes.iter().find(|it| it["name"] == mount["name"])?["hostPath"];
            Some(Mount {
                name: mount["name"].as_str()?.to_owned(),
                host_path: source["path"].as_str()?.into(),
                mount_path: mount["mountPath"].as_str()?.into(),
                read_only: mount["readOnly"] == true,
                path_type: source["type"].as_str().unwrap_or_default().to_owned(),
            })
        };
        Some(Self {
            tuning: tuning(container),
            image: container["image"].as_str()?.to_owned(),
            flags,
            mounts: items(&container["volumeMounts"])
                .iter()
                .filter_map(mount)
                .collect(),
        })
    }

    /// The value that counts: the last.
    pub fn flag(&self, name: &str) -> Option<&str> {
        Some(&self.flags.iter().rfind(|flag| flag.name == name)?.value)
    }
}

fn tuning(container: &Value) -> Vec<Flag> {
    let mut all = Vec::new();
    let mut add = |name: String, value: &Value| {
        // A variable may hold a password.
        let value = Digest::of(value.to_string()).short();
        all.push(Flag { name, value })
    };
    for variable in container["env"].as_array().into_iter().flatten() {
        add(
            format!("env.{}", variable["name"].as_str().unwrap_or_default()),
            variable,
        );
    }
    for kind in ["limits", "requests"] {
        for (name, value) in container["resources"][kind]
            .as_object()
            .into_iter()
            .flatten()
        {
            add(format!("{kind}.{name}"), value);
        }
    }
    for kind in ["livenessProbe", "readinessProbe", "startupProbe"] {
        let mut probe = container[kind].clone();
        // kubeadm's versions name the port in different ways, and each of its commands has its own time for a start.
        let threshold = (kind == "startupProbe").then_some("/failureThreshold");
        for varied in ["/httpGet/host", "/httpGet/port"]
            .into_iter()
            .chain(threshold)
        {
            probe.pointer_mut(varied).map(Value::take);
        }
        if !probe.is_null() {
            add(kind.to_owned(), &probe);
        }
    }
    all
}

pub const QUOTA_FLAG: &str = "quota-backend-bytes";

/// The most that the database of an etcd with these flags may have.
pub fn etcd_quota(flags: &[Flag]) -> u64 {
    let flag = flags.iter().rfind(|flag| flag.name == QUOTA_FLAG);
    flag.and_then(|flag| flag.value.parse().ok())
        .filter(|&it| it > 0)
        .unwrap_or(2 << 30)
}

/// Where a path of the container lies on the host. `None` if no mount leads there.
pub fn host_path(mounts: &[Mount], inside: &Path) -> Option<PathBuf> {
    let holding = mounts
        .iter()
        .filter(|it| inside.starts_with(&it.mount_path));
    let mount = holding.max_by_key(|it| it.mount_path.as_os_str().len())?;
    let rest = inside.strip_prefix(&mount.mount_path).ok()?;
    let stays_inside = rest.iter().all(|part| part != "..");
    stays_inside.then(|| mount.host_path.join(rest).components().collect())
}
