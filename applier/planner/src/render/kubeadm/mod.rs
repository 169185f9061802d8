//! kubeadm's input. Versions and addresses are always explicit: otherwise kubeadm asks the internet
//! and the default route, and an air-gapped host has neither.

mod types;

use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::Purpose;
use kbundle_manifests::{
    Check,
    inventory::{API_PORT, Host, KubeProxy},
};
use kbundle_protocol::{DISCOVERY_FILE, Secret};
use serde_json::{Value, json};
pub use types::API_VERSION;
use types::{
    Addon, ApiEndpoint, BootstrapToken, ClusterConfiguration, Discovery, Etcd, FileDiscovery,
    InitConfiguration, JoinConfiguration, JoinControlPlane, LocalEtcd, Networking,
    NodeRegistration, Timeouts,
};

use super::{
    artifacts,
    files::joined,
    kubelet, labels_and_taints,
    merge::{merge, merged},
    selinux,
};
use crate::{
    kube::{ClusterState, Overlay, objects::JOIN_TOKEN},
    model::{DesiredState, Node, facts_request::COMMANDS},
    text,
};

/// Of the keys in a cluster that kbundle creates.
pub const ALGORITHM: &str = "ECDSA-P256";

fn documents(documents: &[Value]) -> Secret {
    documents
        .iter()
        .map(text::json)
        .collect::<Vec<_>>()
        .join("---\n")
        .into()
}

pub fn init(desired: &DesiredState, node: &Node) -> Secret {
    let shared_kubelet = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "systemd"});
    documents(&[
        init_document(desired, node),
        cluster(desired, node),
        shared_kubelet,
        kube_proxy(desired),
    ])
}

/// The input of `init` for a cluster that has its configuration already.
pub fn init_again(desired: &DesiredState, node: &Node, cluster: Value, kubelet: Value) -> Secret {
    documents(&[init_document(desired, node), cluster, kubelet])
}

/// The input of single phases of `init`, on a control plane that is a member already and runs this version.
pub fn reconfigure(
    desired: &DesiredState,
    node: &Node,
    cluster: Value,
    version: &semver::Version,
) -> Secret {
    documents(&member_documents(desired, node, cluster, version))
}

/// Like [`reconfigure`], without any patches.
pub fn unpatched(
    desired: &DesiredState,
    node: &Node,
    cluster: Value,
    version: &semver::Version,
) -> Secret {
    let [mut init, cluster] = member_documents(desired, node, cluster, version);
    if let Some(fields) = init.as_object_mut() {
        fields.remove("patches");
    }
    documents(&[init, cluster])
}

fn member_documents(
    desired: &DesiredState,
    node: &Node,
    mut cluster: Value,
    version: &semver::Version,
) -> [Value; 2] {
    let mut init = patched_init(desired, node);
    if let Some(mut address) = node.kubernetes_files().and_then(|it| it.api_server) {
        if node.host.is_moving() {
            address.set_ip(node.ip());
        }
        init["localAPIEndpoint"] =
            json!({"advertiseAddress": address.ip(), "bindPort": address.port()});
    }
    cluster["kubernetesVersion"] = format!("v{version}").into();
    [init, cluster]
}

/// The input of the phases of `init` that make CoreDNS and kube-proxy.
pub fn core_addons(desired: &DesiredState, node: &Node, cluster: &ClusterState) -> Secret {
    let proxy = cluster
        .kube_proxy
        .clone()
        .unwrap_or_else(|| kube_proxy(desired));
    documents(&[patched_init(desired, node), cluster.config.clone(), proxy])
}

/// The directory of kubeadm's patches, which every command that writes manifests must be given again.
pub fn patches<'a>(desired: &DesiredState, node: &'a Node) -> Option<&'a str> {
    sites_patches(node.config()).or_else(|| selinux::patches(desired, node))
}

pub fn sites_patches(host: &Host) -> Option<&str> {
    let tables = host
        .merges
        .iter()
        .rev()
        .flat_map(|merge| [&merge.join, &merge.init]);
    tables
        .filter_map(|table| table.get("patches"))
        .find_map(|patches| patches.get("directory")?.as_str())
}

/// Everything that the inventory merges into for this node, for `kubeadm config validate`.
pub fn for_validation(desired: &DesiredState, node: &Node) -> Secret {
    let dummy = Secret::from("000000.0000000000000000".to_owned());
    let join = join_document(desired, node, dummy, None);
    documents(&[
        init_document(desired, node),
        cluster(desired, node),
        kubelet::config(desired, node),
        kube_proxy(desired),
        join,
    ])
}

fn patched_init(desired: &DesiredState, node: &Node) -> Value {
    with_patches(init_document(desired, node), patches(desired, node))
}

fn with_patches(mut document: Value, directory: Option<&str>) -> Value {
    if let Some(directory) = directory {
        document["patches"] = json!({"directory": directory});
    }
    document
}

fn init_document(desired: &DesiredState, node: &Node) -> Value {
    let init = InitConfiguration {
        api_version: API_VERSION,
        // kubeadm insists on making a token. Joins get their own, so this one may as well be born dead.
        bootstrap_tokens: vec![BootstrapToken {
            description: JOIN_TOKEN,
            ttl: "1s",
        }],
        local_api_endpoint: ApiEndpoint {
            advertise_address: node.ip(),
            bind_port: API_PORT,
        },
        node_registration: registration(desired, node),
        certificate_key: None,
    };
    let init = merged(init, node.config().merges.iter().map(|merge| &merge.init));
    with_patches(init, selinux::patches(desired, node))
}

/// The input of `upload-certs` on a control plane whose API server listens at `address`.
pub fn upload_certs(node: &Node, address: SocketAddr, cluster: Value, key: Secret) -> Secret {
    let init = InitConfiguration {
        api_version: API_VERSION,
        bootstrap_tokens: Vec::new(),
        local_api_endpoint: ApiEndpoint {
            advertise_address: address.ip(),
            bind_port: address.port(),
        },
        node_registration: NodeRegistration {
            name: node.name.to_string(),
            cri_socket: node.runtime.endpoint(),
            taints: Vec::new(),
            ignore_preflight_errors: Vec::new(),
        },
        certificate_key: Some(key),
    };
    documents(&[json!(init), cluster])
}

pub fn join(
    desired: &DesiredState,
    node: &Node,
    token: Secret,
    certificate_key: Option<Secret>,
) -> Secret {
    documents(&[join_document(desired, node, token, certificate_key)])
}

fn join_document(
    desired: &DesiredState,
    node: &Node,
    token: Secret,
    certificate_key: Option<Secret>,
) -> Value {
    let local_api_endpoint = ApiEndpoint {
        advertise_address: node.ip(),
        bind_port: API_PORT,
    };
    let join = JoinConfiguration {
        api_version: API_VERSION,
        discovery: Discovery {
            file: FileDiscovery {
                kube_config_path: DISCOVERY_FILE,
            },
            tls_bootstrap_token: token,
        },
        node_registration: registration(desired, node),
        control_plane: certificate_key.map(|certificate_key| JoinControlPlane {
            local_api_endpoint,
            certificate_key,
        }),
        timeouts: Timeouts { discovery: "1m0s" },
    };
    let join = merged(join, node.config().merges.iter().map(|merge| &merge.join));
    with_patches(join, selinux::patches(desired, node))
}

/// Pins the CA that kbundle read over SSH. Unlike discovery by token, it need not wait for a signature.
pub fn discovery(desired: &DesiredState, ca: &str) -> String {
    let cluster = json!({"server": format!("https://{}", desired.settings.endpoint), "certificate-authority-data": BASE64_STANDARD.encode(ca)});
    text::json(
        &json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]}),
    )
}

/// Whether kubeadm's check of the kernel is skipped.
/// In a container, kubeadm looks for a kernel configuration that only the machine has.
pub fn skips_system_verification(node: &Node) -> bool {
    node.facts().kernel.shared || node.waives(Check::Kernel) || node.waives(Check::CgroupV1)
}

fn registration(desired: &DesiredState, node: &Node) -> NodeRegistration {
    let ignored = [
        ("NumCPU", node.waives(Check::Cpus)),
        ("Mem", node.waives(Check::Memory)),
        ("Swap", kubelet::tolerates_swap(desired, node)),
        ("SystemVerification", skips_system_verification(node)),
        // lvscare's static pod is there before the join.
        (
            "DirAvailable--etc-kubernetes-manifests",
            !node.is_control_plane(),
        ),
    ];
    let mut ignored: Vec<_> = ignored
        .into_iter()
        .filter(|(_, ignored)| *ignored)
        .map(|(name, _)| name.to_owned())
        .collect();
    if node.waives(Check::Ports) {
        ignored.extend(node.taken_ports().iter().map(|port| format!("Port-{port}")));
    }
    if node.waives(Check::Commands) {
        let missing = COMMANDS
            .into_iter()
            .filter(|command| !node.facts().commands.contains(*command));
        ignored.extend(missing.map(|command| format!("FileExisting-{command}")));
    }
    if node.is_control_plane() {
        // kbundle has checked that it is empty. kubeadm would trip over `lost+found` on a disk of its own.
        ignored.push(format!(
            "DirAvailable-{}",
            desired
                .settings
                .etcd_directory
                .to_string_lossy()
                .replace('/', "-")
        ));
    }
    NodeRegistration {
        name: node.name.to_string(),
        cri_socket: node.runtime.endpoint(),
        taints: labels_and_taints::initial_taints(desired, node),
        ignore_preflight_errors: ignored,
    }
}

pub fn cluster(desired: &DesiredState, node: &Node) -> Value {
    let settings = &desired.settings;
    let config = ClusterConfiguration {
        api_version: API_VERSION,
        cluster_name: settings.name.clone(),
        kubernetes_version: format!("v{}", desired.lock.kubernetes),
        control_plane_endpoint: settings.endpoint.to_string(),
        encryption_algorithm: ALGORITHM,
        networking: Networking {
            pod_subnet: joined(&settings.pod_cidrs),
            service_subnet: joined(&settings.service_cidrs),
            dns_domain: settings.dns_domain.clone(),
        },
        etcd: Etcd {
            local: LocalEtcd {
                data_dir: settings.etcd_directory.clone(),
                image_tag: artifacts::image(desired, node, Purpose::Etcd)
                    .and_then(|image| image.tag.clone())
                    .unwrap_or_default(),
            },
        },
        proxy: Addon {
            disabled: settings.record.kube_proxy == KubeProxy::None,
        },
    };
    let mut config = json!(config);
    if let overlay @ Value::Object(_) = Overlay::wanted(desired).cluster {
        merge(&mut config, overlay);
    }
    config
}

fn kube_proxy(desired: &DesiredState) -> Value {
    let record = &desired.settings.record;
    let mut config =
        json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"});
    if record.kube_proxy != KubeProxy::None {
        config["mode"] = json!(record.kube_proxy);
    }
    if let Some(vip) = record.vip {
        // In IPVS mode kube-proxy deletes every virtual server that it does not know.
        config["ipvs"] = json!({"excludeCIDRs": [ipnet::IpNet::from(vip)]});
    }
    if desired
        .nodes
        .iter()
        .any(|node| !node.facts().kernel.may_size_conntrack)
    {
        config["conntrack"] = json!({"maxPerCore": 0});
    }
    merged(config, [&desired.inventory.cluster.merge.kube_proxy])
}
