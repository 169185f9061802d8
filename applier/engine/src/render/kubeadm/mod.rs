//! kubeadm's input. Versions and addresses are always explicit: otherwise kubeadm asks the internet
//! and the default route, and an air-gapped host has neither.

mod types;

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::Purpose;
use kbundle_manifests::inventory::{self, API_PORT, Flags, KubeProxy};
use kbundle_protocol::{DISCOVERY_FILE, Secret, paths};
use serde_json::{Value, json};

use super::{artifacts, cis, joined, kubelet, marks, merge::merged};
use crate::{
    cluster::objects::JOIN_TOKEN,
    site::{COMMANDS, Node, Site},
};
use types::*;

fn documents(documents: &[Value]) -> Secret {
    documents
        .iter()
        .map(super::json)
        .collect::<Vec<_>>()
        .join("---\n")
        .into()
}

pub fn init(site: &Site, node: &Node) -> Secret {
    let shared_kubelet = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "systemd"});
    documents(&[
        init_document(site, node),
        cluster(site, node),
        shared_kubelet,
        kube_proxy(site),
    ])
}

/// For a cluster that has its configuration already.
pub fn init_again(site: &Site, node: &Node, cluster: Value, kubelet: Value) -> Secret {
    documents(&[init_document(site, node), cluster, kubelet])
}

/// Everything that the inventory merges into for this node, for `kubeadm config validate`.
pub fn for_validation(site: &Site, node: &Node) -> Secret {
    let dummy = Secret::from("000000.0000000000000000".to_owned());
    let join = join_document(site, node, dummy, None);
    documents(&[
        init_document(site, node),
        cluster(site, node),
        kubelet::config(site, node),
        kube_proxy(site),
        join,
    ])
}

fn init_document(site: &Site, node: &Node) -> Value {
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
        node_registration: registration(site, node),
        certificate_key: None,
    };
    merged(init, node.host.merges.iter().map(|merge| &merge.init))
}

/// For `upload-certs` on a control plane whose API server listens at `address`.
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

pub fn join(site: &Site, node: &Node, token: Secret, certificate_key: Option<Secret>) -> Secret {
    documents(&[join_document(site, node, token, certificate_key)])
}

fn join_document(
    site: &Site,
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
        node_registration: registration(site, node),
        control_plane: certificate_key.map(|certificate_key| JoinControlPlane {
            local_api_endpoint,
            certificate_key,
        }),
        timeouts: Timeouts { discovery: "1m0s" },
    };
    merged(join, node.host.merges.iter().map(|merge| &merge.join))
}

/// Pins the CA that kbundle read over SSH. Unlike discovery by token, it need not wait for a signature.
pub fn discovery(site: &Site, ca: &str) -> String {
    let cluster = json!({"server": format!("https://{}", site.settings.endpoint), "certificate-authority-data": BASE64_STANDARD.encode(ca)});
    super::json(
        &json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]}),
    )
}

fn registration(site: &Site, node: &Node) -> NodeRegistration {
    let ignored = [
        ("NumCPU", node.waives("cpus")),
        ("Mem", node.waives("memory")),
        ("Swap", kubelet::tolerates_swap(site, node)),
        // In a container, kubeadm looks for a kernel configuration that only the machine has.
        (
            "SystemVerification",
            node.facts.kernel.shared || node.waives("kernel") || node.waives("cgroup-v1"),
        ),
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
    if node.waives("ports") {
        ignored.extend(
            node.facts
                .listening_ports
                .iter()
                .map(|port| format!("Port-{port}")),
        );
    }
    if node.waives("commands") {
        let missing = COMMANDS
            .into_iter()
            .filter(|command| !node.facts.commands.contains(*command));
        ignored.extend(missing.map(|command| format!("FileExisting-{command}")));
    }
    if node.is_control_plane() {
        // kbundle has checked that it is empty. kubeadm would trip over `lost+found` on a disk of its own.
        ignored.push(format!(
            "DirAvailable-{}",
            site.settings
                .etcd_directory
                .to_string_lossy()
                .replace('/', "-")
        ));
    }
    NodeRegistration {
        name: node.name.to_string(),
        cri_socket: node.runtime.endpoint(),
        taints: marks::initial_taints(site, node),
        ignore_preflight_errors: ignored,
    }
}

pub fn cluster(site: &Site, node: &Node) -> Value {
    let (wanted, settings) = (&site.inventory.cluster, &site.settings);
    let hardened = |flags: &'static [(&str, &str)]| if cis::is_on(site) { flags } else { &[] };
    let own_sans = settings
        .record
        .vip
        .iter()
        .map(ToString::to_string)
        .chain(["localhost", "127.0.0.1"].map(str::to_owned));
    let profile_files = [cis::AUDIT_POLICY, paths::ENCRYPTION_CONFIG]
        .into_iter()
        .filter(|_| cis::is_on(site));
    let config = ClusterConfiguration {
        api_version: API_VERSION,
        cluster_name: settings.name.clone(),
        kubernetes_version: format!("v{}", site.lock.kubernetes),
        control_plane_endpoint: settings.endpoint.to_string(),
        encryption_algorithm: "ECDSA-P256",
        networking: Networking {
            pod_subnet: joined(&settings.pod_cidrs),
            service_subnet: joined(&settings.service_cidrs),
            dns_domain: settings.dns_domain.clone(),
        },
        api_server: ApiServer {
            cert_sans: own_sans
                .chain(wanted.cert_sans.iter().map(ToString::to_string))
                .collect(),
            component: component(
                &wanted.api_server,
                hardened(&cis::API_SERVER),
                profile_files,
            ),
        },
        controller_manager: component(
            &wanted.controller_manager,
            hardened(&cis::CONTROLLER_MANAGER),
            [],
        ),
        scheduler: component(&wanted.scheduler, hardened(&cis::SCHEDULER), []),
        etcd: Etcd {
            local: LocalEtcd {
                data_dir: settings.etcd_directory.clone(),
                image_tag: artifacts::image(site, node, Purpose::Etcd)
                    .and_then(|image| image.tag.clone())
                    .unwrap_or_default(),
                extra_args: arguments(&[], &wanted.etcd.args),
            },
        },
        proxy: Addon {
            disabled: settings.record.kube_proxy == KubeProxy::None,
        },
    };
    merged(config, [&wanted.merge.cluster])
}

fn arguments(defaults: &[(&str, &str)], given: &Flags) -> Vec<Argument> {
    let given = given.iter().map(|(flag, value)| (flag.as_str(), &*value.0));
    let flags: BTreeMap<_, _> = defaults.iter().copied().chain(given).collect();
    flags
        .into_iter()
        .map(|(name, value)| Argument {
            name: name.to_owned(),
            value: value.to_owned(),
        })
        .collect()
}

fn component<'a>(
    wanted: &'a inventory::Component,
    defaults: &[(&str, &str)],
    files: impl IntoIterator<Item = &'a str>,
) -> Component {
    let extra_args = arguments(defaults, &wanted.args);
    let files = files
        .into_iter()
        .chain(wanted.files.iter().map(|file| file.to.as_str()))
        .map(|path| (path, "File"));
    // A log written inside the container would be lost with it.
    let log = extra_args
        .iter()
        .find(|argument| argument.name == "audit-log-path" && argument.value.starts_with('/'));
    let logs = log
        .and_then(|log| Path::new(&log.value).parent()?.to_str())
        .map(|path| (path, "DirectoryOrCreate"));
    let volume = |(number, (path, path_type)): (usize, (&str, &'static str))| Volume {
        name: format!("kbundle-{number}"),
        host_path: path.to_owned(),
        mount_path: path.to_owned(),
        read_only: path_type == "File",
        path_type,
    };
    let mounts: BTreeMap<_, _> = files.chain(logs).collect();
    let extra_volumes = mounts.into_iter().enumerate().map(volume).collect();
    Component {
        extra_args,
        extra_volumes,
    }
}

fn kube_proxy(site: &Site) -> Value {
    let record = &site.settings.record;
    let mut config =
        json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"});
    if record.kube_proxy != KubeProxy::None {
        config["mode"] = json!(record.kube_proxy);
    }
    if let Some(vip) = record.vip {
        // In IPVS mode kube-proxy deletes every virtual server that it does not know.
        config["ipvs"] = json!({"excludeCIDRs": [ipnet::IpNet::from(vip)]});
    }
    if site
        .nodes
        .iter()
        .any(|node| !node.facts.kernel.may_size_conntrack)
    {
        config["conntrack"] = json!({"maxPerCore": 0});
    }
    merged(config, [&site.inventory.cluster.merge.kube_proxy])
}
