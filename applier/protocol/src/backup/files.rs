//! Which of a control plane's files a backup needs.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use serde_json::Value;

use super::PKI;
use crate::{StaticPod, host_path, paths};

/// Goes through the files that a restore of these components needs. What one file holds can lead to more.
pub struct NeededFiles<'a> {
    pending: Vec<(PathBuf, Option<&'a StaticPod>)>,
    current: Option<(PathBuf, Option<&'a StaticPod>)>,
    seen: BTreeSet<PathBuf>,
}

impl<'a> NeededFiles<'a> {
    pub fn of(components: impl Iterator<Item = &'a StaticPod>) -> Self {
        let used = components.flat_map(|pod| {
            used_files(pod)
                .into_iter()
                .map(move |path| (path, Some(pod)))
        });
        Self {
            pending: Vec::from_iter(used.chain(PKI.map(|path| (path.into(), None)))),
            current: None,
            seen: BTreeSet::new(),
        }
    }

    pub fn next_path(&mut self) -> Option<PathBuf> {
        self.current = std::iter::from_fn(|| self.pending.pop())
            .find(|(path, _)| self.seen.insert(path.clone()));
        Some(self.current.as_ref()?.0.clone())
    }

    /// Adds the files that are named in the text of the last one.
    pub fn follow(&mut self, text: &str) {
        if let Some((path, Some(pod))) = self.current.take() {
            let named = files_named_in(pod, &path, text);
            self.pending
                .extend(named.into_iter().map(|path| (path, Some(pod))));
        }
    }
}

/// Whether a flag names a file that its component reads.
fn is_input(flag: &str) -> bool {
    let is_named_so = ["file", "config", "key", "certificate", "authority"]
        .iter()
        .any(|ending| flag.ends_with(ending));
    is_named_so && flag != "log-file"
}

/// The host's files that a component mounts one by one or names in a flag, but for those that kubeadm makes.
fn used_files(pod: &StaticPod) -> BTreeSet<PathBuf> {
    let values = pod
        .flags
        .iter()
        .filter(|flag| is_input(&flag.name))
        .flat_map(|flag| flag.value.split([',', ':']));
    let named = values.filter_map(|inside| host_path(&pod.mounts, inside.as_ref()));
    let mounted = pod
        .mounts
        .iter()
        .filter(|it| it.path_type == "File")
        .map(|it| it.host_path.clone());
    named
        .chain(mounted)
        .filter(|path| !is_kubeadms(path))
        .collect()
}

fn is_kubeadms(path: &Path) -> bool {
    paths::pki_files()
        .chain(paths::kubeconfigs())
        .any(|own| Path::new(&own) == path)
}

/// The host's files that a component's configuration file names, such as an admission plugin's kubeconfig.
fn files_named_in(pod: &StaticPod, path: &Path, text: &str) -> Vec<PathBuf> {
    const KEYS: [&str; 6] = [
        "path",
        "kubeConfigFile",
        "certificate-authority",
        "client-certificate",
        "client-key",
        "tokenFile",
    ];
    let (mut found, mut pending) = (
        Vec::new(),
        Vec::from_iter(yaml_serde::from_str::<Value>(text)),
    );
    while let Some(value) = pending.pop() {
        let names = KEYS
            .iter()
            .filter_map(|&key| value[key].as_str())
            .filter(|it| !it.is_empty())
            .map(Path::new);
        found.extend(names.filter_map(|name| {
            match name.is_absolute() {
                true => host_path(&pod.mounts, name),
                false => Some(path.with_file_name(name))
                    .filter(|_| !name.components().any(|it| it == Component::ParentDir)),
            }
        }));
        match value {
            Value::Array(list) => pending.extend(list),
            Value::Object(fields) => pending.extend(fields.into_values()),
            _ => {}
        }
    }
    found.retain(|path| !is_kubeadms(path));
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_backup_finds_the_files_that_a_running_component_uses() {
        let command = [
            "kube-apiserver",
            "--audit-policy-file=/policy/audit.yaml",
            "--audit-log-path=/policy/audit.log",
            "--encryption-provider-config=/etc/kubernetes/pki/at-rest.json",
            "--tls-cert-file=/etc/kubernetes/pki/apiserver.crt",
        ];
        let mounts = [
            ("a", "/policy"),
            ("b", "/one"),
            ("c", "/etc/kubernetes/pki"),
        ]
        .map(|(name, path)| json!({"name": name, "mountPath": path}));
        let pod = json!({"spec": {
            "containers": [{"image": "a", "command": command, "volumeMounts": mounts}],
            "volumes": [
                {"name": "a", "hostPath": {"path": "/srv/policy"}},
                {"name": "b", "hostPath": {"path": "/srv/one", "type": "File"}},
                {"name": "c", "hostPath": {"path": "/etc/kubernetes/pki"}},
            ],
        }});
        let pod = StaticPod::of(&pod).unwrap();
        let admission =
            "plugins:\n- path: image.yaml\n- configuration: {kubeConfigFile: /policy/hook.conf}";
        assert_eq!(
            files_named_in(&pod, "/srv/policy/admission.yaml".as_ref(), admission),
            ["/srv/policy/hook.conf", "/srv/policy/image.yaml"].map(std::path::PathBuf::from)
        );
        assert_eq!(
            used_files(&pod),
            [
                "/etc/kubernetes/pki/at-rest.json",
                "/srv/one",
                "/srv/policy/audit.yaml"
            ]
            .map(std::path::PathBuf::from)
            .into()
        );
    }
}
