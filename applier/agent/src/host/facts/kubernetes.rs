//! What kubeadm and the kubelet have left on the host.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use kbundle_bundles::Digest;
use kbundle_protocol::{KubernetesFiles, StaticPod, paths, paths::MANIFESTS};

use super::{
    data,
    reading::{command_line, text},
};
use crate::{host::files, trees::tree};

/// The control plane's manifests in a directory, by component.
pub fn components(directory: &Path) -> BTreeMap<String, StaticPod> {
    let read = |name: &str| {
        let pod = yaml_serde::from_str(&text(directory.join(format!("{name}.yaml")))).ok()?;
        Some((name.to_owned(), StaticPod::of(&pod)?))
    };
    tree(paths::COMPONENTS.into_iter().filter_map(read))
}

pub fn etcd_directory() -> Option<PathBuf> {
    data::etcd(components(Path::new(MANIFESTS)).get("etcd")?).directory
}

pub fn kubernetes_files() -> Result<KubernetesFiles> {
    let manifest = text("/etc/kubernetes/manifests/kube-apiserver.yaml");
    let endpoint = |line: &str| {
        let (_, value) = line.split_once("kube-apiserver.advertise-address.endpoint:")?;
        value
            .trim()
            .trim_matches(['\'', '"'])
            .parse::<SocketAddr>()
            .ok()
    };
    let key = files::read_if_present(Path::new(paths::SERVICE_ACCOUNT_KEY))?;
    Ok(KubernetesFiles {
        ca: files::read_if_present(Path::new(paths::CLUSTER_CA))?,
        kubelet_kubeconfig: Path::new(paths::KUBERNETES).join("kubelet.conf").exists(),
        kubelet_config: Path::new(paths::KUBEADM_KUBELET_CONFIG).exists(),
        api_server: manifest.lines().find_map(endpoint),
        components: components(Path::new(MANIFESTS)),
        service_account_key: key.filter(|key| !key.is_empty()).map(Digest::of),
        kubelet_command: command_line("kubelet"),
        kubeadm_flags: text(paths::KUBEADM_FLAGS),
    })
}
