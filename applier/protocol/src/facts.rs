//! What a host says about itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use kbundle_bundles::Digest;
use serde::{Deserialize, Serialize};

use crate::{InterfaceAddress, Receipt};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    pub hostname: String,
    pub machine_id: String,
    /// `ID:VERSION_ID` of `/etc/os-release`.
    pub distribution: String,
    pub cpus: usize,
    pub memory_bytes: u64,
    pub addresses: Vec<InterfaceAddress>,
    /// By interface.
    pub mtus: BTreeMap<String, u32>,
    /// The source address of the default route.
    pub outbound: Option<IpAddr>,
    pub listening_ports: BTreeSet<u16>,
    pub resolver: Resolver,
    /// Those of the commands asked about that the host has.
    pub commands: BTreeSet<String>,
    /// Those of the units asked about that run.
    pub active_units: BTreeSet<String>,
    pub directories: Vec<Directory>,
    pub kernel: Kernel,
    pub systemd: bool,
    /// A containerd whose configuration is not kbundle's.
    pub other_containerd: Option<OtherContainerd>,
    pub kubernetes: KubernetesFiles,
    pub receipt: Receipt,
    /// Those whose contents its store keeps.
    pub bundles: BTreeSet<Digest>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Kernel {
    /// The host is a container, so swap, modules and the clock belong to another machine.
    pub shared: bool,
    pub cgroup_v2: bool,
    pub cgroup_controllers: BTreeSet<String>,
    /// Those of the modules asked about that are built in, loaded or installed.
    pub modules: BTreeSet<String>,
    pub ipvs: bool,
    pub swap: bool,
    pub selinux_enforcing: bool,
    /// The interfaces that the kernel configures from IPv6 router advertisements.
    pub hears_routers: BTreeSet<String>,
    pub may_size_conntrack: bool,
    pub may_lower_oom_score: bool,
}

/// The name servers that a pod can reach, which excludes loopback ones.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Resolver {
    pub servers: Vec<IpAddr>,
    /// A file that lists these and no others.
    pub file: Option<PathBuf>,
}

/// A directory that kbundle will write to, judged by its nearest existing ancestor.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Directory {
    pub path: PathBuf,
    pub device: u64,
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub read_only: bool,
    pub noexec: bool,
    /// Nobody but root can replace what is put there.
    pub root_only: bool,
    pub has_content: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OtherContainerd {
    pub running: bool,
    /// Docker uses it too, or it is started with arguments.
    pub entangled: bool,
    /// Those on its command line, which outrank its configuration.
    pub address: Option<PathBuf>,
    pub root: Option<PathBuf>,
    /// What `containerd --version` prints.
    pub version: String,
    /// Its effective configuration, as TOML.
    pub config: String,
}

/// What kubeadm has left on the host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct KubernetesFiles {
    /// The cluster's CA certificate, as PEM.
    pub ca: Option<String>,
    pub kubelet_kubeconfig: bool,
    /// kubeadm has got as far as starting a kubelet.
    pub kubelet_config: bool,
    /// Where this host's API server listens, if it has one.
    pub api_server: Option<SocketAddr>,
    /// The image in the manifest of each of the control plane's components.
    pub images: BTreeMap<String, String>,
    /// The running kubelet's command line.
    pub kubelet_command: Vec<String>,
    /// The part of that which kubeadm keeps in a file.
    pub kubeadm_flags: String,
}
