//! What a host says about itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use kbundle_bundles::Digest;
use serde::{Deserialize, Serialize};

use crate::{InterfaceAddress, Pending, Receipt, Secret, StaticPod};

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
    /// Those that have stopped or failed, and that nothing is about to start.
    pub stopped_units: BTreeSet<String>,
    /// Those that end again and again.
    pub failing_units: BTreeSet<String>,
    pub directories: Vec<Directory>,
    pub kernel: Kernel,
    pub systemd: bool,
    pub leftovers: Leftovers,
    /// A containerd whose configuration is not kbundle's.
    pub other_containerd: Option<OtherContainerd>,
    /// By directory, each registry's `hosts.toml` that is the site's. `None` where the directory has only certificates.
    pub registry_hosts: BTreeMap<PathBuf, Option<Secret>>,
    pub kubernetes: KubernetesFiles,
    pub receipt: Receipt,
    /// Those whose contents its store keeps.
    pub bundles: BTreeSet<Digest>,
    /// The addresses that kbundle has set it up with as a node.
    pub node_ips: Vec<IpAddr>,
    /// The one that it stands for as a control plane. It is never among `addresses`.
    pub floating_ip: Option<IpAddr>,
    /// It has certificates with less than a third of their life left, which kbundle can renew.
    pub renewal_is_due: bool,
    /// What a renewal of certificates has left to do.
    pub renewal: Option<Pending>,
    pub data_directories: DataDirectories,
    pub etcd: Option<EtcdData>,
    /// Where sudo records all that the agent is sent, if it does.
    pub input_log: Option<Directory>,
}

/// What an earlier install or the site may have left in a node's way.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Leftovers {
    /// The drop-ins in effect for the kubelet and containerd.
    pub drop_ins: Vec<DropIn>,
    /// Whether systemd gives every service a proxy, and if so its `NO_PROXY`.
    pub default_proxy: Option<String>,
    /// The CNI configurations in the usual directory.
    pub pod_networks: Vec<PathBuf>,
    /// The files beside kubeadm's manifests that the kubelet would run.
    pub static_pods: Vec<StrayPod>,
    /// The rest is only of a host that is in no cluster. Where its added routes lead.
    pub routes: Vec<ipnet::IpNet>,
    /// Those of them that lead nowhere, such as a `blackhole`.
    pub dead_ends: Vec<ipnet::IpNet>,
    /// What `ip rule` and `ip route show table all` print, for both families.
    pub policy_routing: Vec<(String, String)>,
    /// What `nft list ruleset` prints.
    pub ruleset: String,
    /// Each variant of iptables, other than the host's default, that holds an earlier kube-proxy's rules.
    pub stale_iptables: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DropIn {
    pub path: PathBuf,
    /// The program of its last `ExecStart`, which is empty if that only clears the command.
    pub program: Option<String>,
    /// A program, file or unit without which the service does not start, and which the host lacks.
    pub missing: Option<String>,
    pub sets_proxy: bool,
    pub no_proxy: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StrayPod {
    pub path: PathBuf,
    /// `NAMESPACE/NAME`.
    pub name: String,
    /// Those that its manifest names.
    pub addresses: Vec<IpAddr>,
}

/// Where the files that kbundle has written put each service's data.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DataDirectories {
    pub containerd: Option<PathBuf>,
    pub kubelet: Option<PathBuf>,
    pub store: Option<PathBuf>,
}

/// The data of the etcd in the host's static pod.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EtcdData {
    /// On the host. `None` if it lies inside the container.
    pub directory: Option<PathBuf>,
    /// `None` if there is no database.
    pub database_bytes: Option<u64>,
    /// With its logs.
    pub total_bytes: u64,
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
    pub selinux: bool,
    pub selinux_enforcing: bool,
    /// SELinux is on, and its policy has the types for containers.
    pub selinux_knows_containers: bool,
    /// The interfaces that the kernel configures from IPv6 router advertisements.
    pub hears_routers: BTreeSet<String>,
    pub may_size_conntrack: bool,
    pub may_lower_oom_score: bool,
}

/// The name servers that a pod can reach, which excludes loopback ones.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Resolver {
    pub servers: Vec<IpAddr>,
    /// The file that the kubelet is set to take them from.
    pub in_use: Option<(PathBuf, ResolverFile)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResolverFile {
    /// It has the host's servers and search domains.
    Current,
    Different,
    Missing,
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
    pub has_etcd_member: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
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
    pub config: Secret,
    /// The file that it is configured by, and its text, which is empty if there is none.
    pub file: (PathBuf, Secret),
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
    /// The manifest of each of the control plane's components.
    pub components: BTreeMap<String, StaticPod>,
    /// Of the public key for service accounts, which no two clusters share.
    pub service_account_key: Option<Digest>,
    /// The running kubelet's command line.
    pub kubelet_command: Vec<String>,
    /// The part of that which kubeadm keeps in a file.
    pub kubeadm_flags: String,
}
