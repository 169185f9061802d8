//! Where things lie on a host.

/// The receipt and, unless the inventory moves it, the store.
pub const STATE: &str = "/var/lib/kbundle";
/// Below the store's directory.
pub const STORE: &str = "store-v1";
/// Programs live apart from the store: hardened sites mount `/var` noexec.
pub const PROGRAMS: &str = "/opt/kbundle";
/// The generation in use.
pub const CURRENT: &str = "/opt/kbundle/current";
/// Holds each agent as `agent-DIGEST`.
pub const AGENTS: &str = "/opt/kbundle/bin";
pub const AGENT: &str = "/opt/kbundle/bin/kbundle-agent";
pub const COMMANDS: &str = "/usr/local/bin";
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// In memory-backed `/run`, so it is gone after a reboot. The lock itself ends with the agent.
pub const LOCK: &str = "/run/kbundle.lock";

/// Holds only files of kbundle's.
pub const CONFIG: &str = "/etc/kbundle";
pub const KUBELET_CONFIG: &str = "/etc/kbundle/kubelet.conf.d/50-kbundle.conf";
/// The host's name servers and search domains as pods can use them. The upkeep service keeps it current.
pub const POD_RESOLVER: &str = "/var/lib/kbundle/resolv.conf";
pub const SYSTEM_SETTINGS: &str = "/etc/kbundle/system.json";
pub const API_NAME: &str = "/etc/kbundle/api-name.json";
pub const MAINTENANCE: &str = "/etc/kbundle/maintenance.json";
pub const POD_ROUTES: &str = "/etc/kbundle/pod-routes.json";
pub const NODE_ADDRESSES: &str = "/etc/kbundle/node-addresses.json";
/// The ranges, besides pods and nodes, that may connect to pods.
pub const POD_SOURCES: &str = "/etc/kbundle/pod-sources.json";
/// A link to etcd's database, once the host has joined. While it dangles, the kubelet does not run.
pub const ETCD_GUARD: &str = "/etc/kbundle/etcd-database";
/// Below etcd's data directory.
pub const ETCD_DATABASE: &str = "member/snap/db";
pub const KUBELET_UNIT: &str = "/etc/systemd/system/kubelet.service";
pub const IMAGES_UNIT: &str = "/etc/systemd/system/kbundle-images.service";

pub const NETWORK_MANAGER_CONFIG: &str = "/etc/NetworkManager/conf.d/kbundle.conf";

pub const FIREWALLD_POLICIES: [&str; 2] = [
    "/etc/firewalld/policies/kbundle-node.xml",
    "/etc/firewalld/policies/kbundle-pods.xml",
];
/// Before the usual rules that deny libraries and scripts.
pub const FAPOLICYD_RULES: &str = "/etc/fapolicyd/rules.d/29-kbundle-node.rules";

pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
/// Has a directory for each registry, which says where containerd pulls from.
pub const REGISTRY_HOSTS: &str = "/etc/containerd/certs.d";
pub const CONTAINERD_UNIT: &str = "/etc/systemd/system/containerd.service";

pub const KUBERNETES: &str = "/etc/kubernetes";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
pub const PKI: &str = "/etc/kubernetes/pki";
pub const CLUSTER_CA_KEY: &str = "/etc/kubernetes/pki/ca.key";
/// kubeadm writes here, whichever directory the kubelet has for its data.
pub const KUBELET: &str = "/var/lib/kubelet";
pub const KUBEADM_KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBEADM_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
/// The default for etcd's data.
pub const ETCD_DATA: &str = "/var/lib/etcd";
/// The default for CNI's configurations.
pub const CNI_CONFIGS: &str = "/etc/cni/net.d";
/// Among those.
pub const POD_NETWORK_CONFIG: &str = "10-kbundle.conflist";
pub const ROOT_KUBECONFIG: &str = "/root/.kube/config";
/// Keeps the directory of static pods on a worker.
pub const MANIFESTS_KEEPER: &str = "/etc/kubernetes/manifests/.kubelet-keep";
pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
pub const CLUSTER_CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const SERVICE_ACCOUNT_KEY: &str = "/etc/kubernetes/pki/sa.pub";
pub const AUDIT_LOGS: &str = "/var/log/kubernetes/audit";
pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/encryption/config.json";

/// In etcd's directory, so that finished data gets its name in one step.
pub const RESTORE_STAGING: &str = ".kbundle-restore-";

pub const COMPONENTS: [&str; 4] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// The static pod of one of the [`COMPONENTS`].
pub fn manifest(component: &str) -> std::path::PathBuf {
    format!("{MANIFESTS}/{component}.yaml").into()
}

/// The certificates and keys that kubeadm makes.
pub fn pki_files() -> impl Iterator<Item = String> {
    let names = [
        "apiserver",
        "apiserver-etcd-client",
        "apiserver-kubelet-client",
        "etcd/ca",
        "etcd/healthcheck-client",
        "etcd/peer",
        "etcd/server",
        "front-proxy-ca",
        "front-proxy-client",
        "sa",
        // Last, because it shows which cluster a half-cleaned host was in.
        "ca",
    ];
    names
        .into_iter()
        .flat_map(|name| ["key", "pub", "crt"].map(|ending| format!("{PKI}/{name}.{ending}")))
}

/// Those that kubeadm and the kubelet write.
pub fn kubeconfigs() -> impl Iterator<Item = String> {
    let names = [
        "admin",
        "super-admin",
        "kubelet",
        "bootstrap-kubelet",
        "controller-manager",
        "scheduler",
    ];
    names
        .into_iter()
        .map(|name| format!("{KUBERNETES}/{name}.conf"))
}
