//! How a control plane's manifest differs from the one that kubeadm would write from the cluster's configuration.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{Flag, Mount, StaticPod};

/// kubeadm gives these to a member as it joins, and etcd ignores them afterwards.
const JOINING_FLAGS: [&str; 2] = ["initial-cluster", "initial-cluster-state"];
const REPEATABLE_FLAGS: [&str; 3] = [
    "service-account-issuer",
    "service-account-key-file",
    "tls-sni-cert-key",
];

/// Where kubeadm's configuration has a component's table, as a JSON pointer.
pub fn section_of(component: &str) -> &'static str {
    match component {
        "etcd" => "/etcd/local",
        "kube-apiserver" => "/apiServer",
        "kube-controller-manager" => "/controllerManager",
        _ => "/scheduler",
    }
}

fn listed<T: DeserializeOwned>(config: &Value, component: &str, key: &str) -> Vec<T> {
    let list = config
        .pointer(section_of(component))
        .map(|section| section[key].clone());
    serde_json::from_value(list.unwrap_or_default()).unwrap_or_default()
}

impl Flag {
    /// A component's, in kubeadm's configuration or in an overlay of it.
    pub fn listed(config: &Value, component: &str) -> Vec<Self> {
        listed(config, component, "extraArgs")
    }

    pub fn is_repeatable(&self) -> bool {
        REPEATABLE_FLAGS.contains(&&*self.name)
    }
}

impl Mount {
    /// As [`Flag::listed`].
    pub fn listed(config: &Value, component: &str) -> Vec<Self> {
        listed(config, component, "extraVolumes")
    }
}

/// What someone has done to one manifest.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub component: String,
    /// Added, or given another value.
    pub flags: Vec<Flag>,
    pub removed_flags: Vec<String>,
    pub mounts: Vec<Mount>,
    /// The variables, resources and probes that were added, changed or removed.
    pub tuned: Vec<String>,
    /// All of its flags.
    pub running: Vec<Flag>,
}

impl Edit {
    pub fn between(component: &str, expected: &StaticPod, running: &StaticPod) -> Option<Self> {
        let counts = |flag: &&Flag| component != "etcd" || !JOINING_FLAGS.contains(&&*flag.name);
        let is_expected = |mount: &Mount| {
            expected
                .mounts
                .iter()
                .any(|it| (&it.host_path, &it.mount_path) == (&mount.host_path, &mount.mount_path))
        };
        let removed = expected
            .flags
            .iter()
            .filter(counts)
            .filter(|flag| running.flag(&flag.name).is_none());
        let changed = running
            .tuning
            .iter()
            .filter(|it| !expected.tuning.contains(it));
        let is_gone = |it: &&Flag| running.tuning.iter().all(|other| other.name != it.name);
        let tuned = changed.chain(expected.tuning.iter().filter(is_gone));
        let edit = Self {
            component: component.to_owned(),
            flags: running
                .flags
                .iter()
                .filter(counts)
                .filter(|flag| !expected.flags.contains(flag))
                .cloned()
                .collect(),
            removed_flags: removed.map(|flag| flag.name.clone()).collect(),
            mounts: running
                .mounts
                .iter()
                .filter(|mount| !is_expected(mount))
                .cloned()
                .collect(),
            tuned: tuned.map(|it| it.name.clone()).collect(),
            running: running.flags.clone(),
        };
        (!edit.is_empty()).then_some(edit)
    }

    /// What both have. `None` if that is nothing.
    pub fn shared_with(mut self, other: &Self) -> Option<Self> {
        self.flags.retain(|it| other.flags.contains(it));
        self.removed_flags
            .retain(|it| other.removed_flags.contains(it));
        self.mounts.retain(|it| other.mounts.contains(it));
        self.tuned.retain(|it| other.tuned.contains(it));
        (!self.is_empty()).then_some(self)
    }

    pub fn is_empty(&self) -> bool {
        self.flags.is_empty()
            && self.removed_flags.is_empty()
            && self.mounts.is_empty()
            && self.tuned.is_empty()
    }

    /// Writes it into kubeadm's configuration.
    pub fn fold_into(&self, config: &mut Value) {
        let (mut flags, mut mounts) = (
            Flag::listed(config, &self.component),
            Mount::listed(config, &self.component),
        );
        for edited in &self.flags {
            flags.retain(|flag| flag.name != edited.name);
            let all = Vec::from_iter(
                self.running
                    .iter()
                    .filter(|flag| flag.name == edited.name)
                    .cloned(),
            );
            // The first issuer is the one that signs, and of other flags the last counts.
            let overridden = if edited.is_repeatable() {
                0
            } else {
                all.len().saturating_sub(1)
            };
            flags.extend(all.into_iter().skip(overridden));
        }
        mounts.retain(|mount| self.mounts.iter().all(|it| it.name != mount.name));
        mounts.extend(self.mounts.iter().cloned());
        let section = config.pointer_mut(section_of(&self.component));
        if let Some(section) = section.filter(|it| it.is_object() || it.is_null()) {
            section["extraArgs"] = json!(flags);
            if self.component != "etcd"
                && (!mounts.is_empty() || section["extraVolumes"].is_array())
            {
                section["extraVolumes"] = json!(mounts);
            }
        }
    }
}
