//! Where a host keeps its data.

use std::path::PathBuf;

use kbundle_manifests::inventory::{Cluster, Host, HostPath};
use kbundle_protocol::paths;

fn or_default(path: &Option<HostPath>, default: &str) -> PathBuf {
    path.as_ref().map_or(default, HostPath::as_str).into()
}

pub fn store_directory(host: &Host) -> PathBuf {
    or_default(&host.dirs.store, paths::STATE)
}

pub fn containerd_directory(host: &Host) -> PathBuf {
    or_default(&host.dirs.containerd, "/var/lib/containerd")
}

pub fn kubelet_directory(host: &Host) -> PathBuf {
    or_default(&host.dirs.kubelet, paths::KUBELET)
}

pub fn etcd_directory(cluster: &Cluster) -> PathBuf {
    or_default(&cluster.etcd.data_dir, paths::ETCD_DATA)
}
