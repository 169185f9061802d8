//! What Kubespray's groups and variables mean. KubeKey 4 has the same groups, and other names for a host's variables.

use std::net::IpAddr;

use super::{
    ansible::{Host, Inventory},
    audit::Audit,
    draft::{Draft, Roles, Settings},
    reason::Reason,
    tree::Tree,
};
use crate::{
    Error, Source,
    inventory::{API_PORT, Role},
};

const CONTROL_PLANES: [&str; 2] = ["kube_control_plane", "kube_master"];
const WORKERS: [&str; 2] = ["kube_node", "kube_worker"];
/// The groups that are Ansible's or the installer's, and not the site's.
const STRUCTURAL: [&str; 5] = ["all", "ungrouped", "k8s_cluster", "etcd", "calico_rr"];
const BASTION: &str = "bastion";

// In each, the name that Ansible prefers comes first.
const ADDRESS: [&str; 3] = ["ansible_ssh_host", "ansible_host", "connector.host"];
const USER: [&str; 3] = ["ansible_ssh_user", "ansible_user", "connector.user"];
const PORT: [&str; 3] = ["ansible_ssh_port", "ansible_port", "connector.port"];
const KEY: [&str; 3] = [
    "ansible_ssh_private_key_file",
    "ansible_private_key_file",
    "connector.private_key",
];
const CONTAINERD_DATA: [&str; 2] = ["containerd_storage_dir", "cri.containerd.data_root"];
/// kbundle needs no telling: it has no Python, uses sudo when it must, and names members as kubeadm does.
const NEEDLESS: [&str; 3] = [
    "ansible_python_interpreter",
    "ansible_become",
    "etcd_member_name",
];

pub fn convert(mut inventory: Inventory, source: &Source) -> Result<Draft, Error> {
    // Kubespray makes this group itself.
    for group in CONTROL_PLANES.iter().chain(&WORKERS) {
        inventory.add_child("k8s_cluster", group);
    }
    let mut draft = Draft::default();
    let (bastions, hosts): (Vec<_>, Vec<_>) =
        inventory.resolve(source)?.into_iter().partition(is_bastion);
    let has_etcd_group = hosts.iter().any(|host| is_in(host, &["etcd"]));
    let first = hosts.iter().position(|host| is_in(host, &CONTROL_PLANES));
    let leader = first.map(|at| hosts[at].clone()).unwrap_or_default();
    let mut bastions = bastions.into_iter();
    let jump = bastions.next();
    bastions.for_each(|spare| draft.leave(Reason::NoRole, spare.name));
    let jump = jump.map_or_else(Tree::default, |it| through(&mut draft, it, &leader));
    let mut shared = Settings::new();
    draft.set_host(&mut shared, "ssh.jump", jump);
    for (at, mut host) in hosts.into_iter().enumerate() {
        let roles = Roles {
            control_plane: is_in(&host, &CONTROL_PLANES),
            worker: is_in(&host, &WORKERS),
            etcd: has_etcd_group.then_some(is_in(&host, &["etcd"])),
        };
        // Every host has the cluster's variables, and the first control plane's count.
        match Some(at) == first {
            true => cluster(&mut draft, &mut host.variables),
            false if roles.control_plane || roles.worker => {
                report_differing_variables(&mut draft, &mut host.variables, &leader)
            }
            false => cluster(&mut Draft::default(), &mut host.variables),
        }
        let mut settings = settings(&mut draft, &mut host);
        settings.extend(shared.clone());
        let connection = host
            .variables
            .take_any(&["ansible_connection", "connector.type"])
            .text();
        let address = draft
            .text_of(&host.variables.take_any(&ADDRESS))
            .unwrap_or(host.name);
        let address = Some(&*address).filter(|_| connection.as_deref() != Some("local"));
        draft.add_host(settings, address, roles, source)?;
        draft.leave_rest(&host.variables);
    }
    draft.finish(source)
}

fn is_among(group: &str, groups: &[&str]) -> bool {
    groups.contains(&&*group.replace('-', "_"))
}

fn is_in(host: &Host, groups: &[&str]) -> bool {
    host.groups.iter().any(|group| is_among(group, groups))
}

fn is_bastion(host: &Host) -> bool {
    let is_node = is_in(host, &CONTROL_PLANES) || is_in(host, &WORKERS);
    host.name == BASTION || is_in(host, &[BASTION]) && !is_node
}

/// Whether the first control plane has a variable just so.
fn shares(leader: &Host, key: &str, variable: &Tree) -> bool {
    leader.variables.value.get(key) == Some(&variable.value)
}

/// Takes a host's variables for the cluster, and lists those that are not the first control plane's.
fn report_differing_variables(draft: &mut Draft, variables: &mut Tree, leader: &Host) {
    let given = variables.entries();
    cluster(&mut Draft::default(), variables);
    for ((key, given), (_, rest)) in given.into_iter().zip(variables.entries()) {
        if given.value != rest.value && !shares(leader, &key, &given) {
            draft.leave(
                Reason::Value,
                format!("{key} where it differs from {}'s", leader.name),
            );
        }
    }
}

/// The bastion as a jump host, which gets the same key and password as the hosts behind it.
fn through(draft: &mut Draft, bastion: Host, leader: &Host) -> Tree {
    let Host {
        name,
        mut variables,
        ..
    } = bastion;
    variables.path = BASTION.to_owned();
    let user = variables
        .take_any(&USER)
        .text()
        .map(|user| format!("{user}@"))
        .unwrap_or_default();
    let address = variables.take_any(&ADDRESS).text().unwrap_or(name);
    let place = variables
        .take_any(&PORT)
        .text()
        .map_or(address.clone(), |port| with_port(&address, &port));
    variables.take_any(&NEEDLESS);
    cluster(&mut Draft::default(), &mut variables);
    for (key, variable) in variables.entries() {
        if !shares(leader, &key, &variable) {
            draft.leave_rest(&variable);
        }
    }
    variables.with(format!("{user}{place}"))
}

fn settings(
    draft: &mut Draft,
    Host {
        name,
        groups,
        variables,
    }: &mut Host,
) -> Settings {
    let mut settings = Settings::new();
    if name.parse::<IpAddr>().is_err() && name != "localhost" {
        draft.set_host(
            &mut settings,
            "name",
            Tree {
                path: format!("the name {name}"),
                value: name.as_str().into(),
            },
        );
    }
    let ips =
        [["ip", "internal_ipv4"], ["ip6", "internal_ipv6"]].map(|names| variables.take_any(&names));
    let node_ip = match ips.each_ref().map(|ip| draft.text_of(ip)) {
        // The installer would find an IPv4 address to go with it. Alone, it would make the node IPv6 only.
        [None, Some(_)] => {
            draft.leave(Reason::Value, &ips[1].path);
            String::new()
        }
        texts => Vec::from_iter(texts.into_iter().flatten()).join(","),
    };
    let access_ip = variables.take("access_ip");
    if access_ip.text() != ips[0].text() {
        draft.leave_rest(&access_ip);
    }
    for (key, from) in [
        (
            "node-ip",
            Tree {
                path: "ip".to_owned(),
                value: node_ip.into(),
            },
        ),
        ("labels", variables.take("node_labels")),
        ("taints", variables.take("node_taints")),
        ("kubelet-args.max-pods", variables.take("kubelet_max_pods")),
        ("dirs.containerd", variables.take_any(&CONTAINERD_DATA)),
        ("ssh.user", variables.take_any(&USER)),
        ("ssh.port", variables.take_any(&PORT)),
        ("ssh.key", variables.take_any(&KEY)),
    ] {
        draft.set_host(&mut settings, key, from);
    }
    variables.take_any(&NEEDLESS);
    drop_if(draft, variables.take("ansible_become_user"), "root");
    drop_if(draft, variables.take("ansible_become_method"), "sudo");
    let known = [&STRUCTURAL[..], &CONTROL_PLANES, &WORKERS].concat();
    let own: Vec<_> = groups
        .iter()
        .filter(|&it| !is_among(it, &known) && Role::try_from(it.clone()).is_err())
        .cloned()
        .collect();
    if !own.is_empty() {
        settings.insert("groups", own.into());
    }
    settings
}

/// Lists a setting unless it has the value that kbundle has anyway.
fn drop_if(draft: &mut Draft, setting: Tree, same: &str) {
    if setting.clone().texts() != [same] {
        draft.leave_rest(&setting);
    }
}

fn cluster(draft: &mut Draft, variables: &mut Tree) {
    draft.set_kubernetes(variables.take_any(&["kube_version", "kubernetes.kube_version"]));
    // Kubespray's `dns_domain` is the cluster's name, unless it is set to more than a reference to that.
    let (name, domain) = (variables.take("cluster_name"), variables.take("dns_domain"));
    let is_reference = |text: String| text.replace(' ', "") == "{{cluster_name}}";
    let is_own = !domain.is_empty() && !domain.text().is_some_and(is_reference);
    draft.set_cluster("dns-domain", if is_own { domain } else { name.clone() });
    draft.set_cluster("name", name);
    for (key, from) in [
        ("pod-cidr", "kube_pods_subnet"),
        ("service-cidr", "kube_service_addresses"),
        ("kube-proxy", "kube_proxy_mode"),
        ("etcd.data-dir", "etcd_data_dir"),
    ] {
        draft.set_cluster(key, variables.take(from));
    }
    endpoint(draft, variables);
    encryption(draft, variables);
    audit(draft, variables);
    network(draft, variables.take("kube_network_plugin"));
}

fn endpoint(draft: &mut Draft, variables: &mut Tree) {
    let mut sans = variables.take("supplementary_addresses_in_ssl_keys");
    let name = variables.take("apiserver_loadbalancer_domain_name");
    let address = variables.take("loadbalancer_apiserver.address");
    let port = variables.take("loadbalancer_apiserver.port");
    let is_ip = name.text().is_some_and(|it| it.parse::<IpAddr>().is_ok());
    let balancer = match (address.is_empty(), port.is_empty()) {
        (true, true) if !is_ip => {
            draft.set_cluster("api-name", name);
            Tree::default()
        }
        (true, false) => name,
        // Kubespray gives the name this address in /etc/hosts. Clients may use it all the same.
        _ => {
            let name = draft.text_of(&name);
            sans = with_item(sans, name);
            address
        }
    };
    draft.set_cluster("cert-sans", sans);
    let Some(host) = draft.text_of(&balancer) else {
        return draft.leave_rest(&port);
    };
    let port = match port.is_empty() {
        true => Some(API_PORT.to_string()),
        false => draft.text_of(&port),
    };
    match port {
        Some(port) => draft.set_cluster("endpoint", balancer.with(with_port(&host, &port))),
        None => draft.leave(Reason::Value, balancer.path),
    }
}

/// A list that has the item too.
pub fn with_item(list: Tree, item: Option<String>) -> Tree {
    let mut items = Vec::from_iter(list.clone().items().into_iter().map(|it| it.value));
    items.extend(item.map(Into::into).filter(|it| !items.contains(it)));
    list.with(items)
}

/// A new cluster encrypts its Secrets with secretbox anyway.
fn encryption(draft: &mut Draft, variables: &mut Tree) {
    variables.take("kube_encrypt_secret_data");
    drop_if(
        draft,
        variables.take("kube_encryption_algorithm"),
        "secretbox",
    );
    drop_if(
        draft,
        variables.take("kube_encryption_resources"),
        "secrets",
    );
}

fn audit(draft: &mut Draft, variables: &mut Tree) {
    let switch = variables.take("kubernetes_audit");
    if switch.switch() != Some(true) {
        return draft.leave_rest(&switch);
    }
    // The path is in the API server's container, where this directory of the host is mounted.
    let (inside, directory) = (
        variables.take("audit_log_path"),
        variables.take("audit_log_hostpath"),
    );
    let file = draft.text_of(&inside);
    let path = match file.as_ref().and_then(|it| it.rsplit('/').next()) {
        Some("-") => "-".to_owned(),
        file => format!(
            "{}/{}",
            draft
                .text_of(&directory)
                .as_deref()
                .unwrap_or("/var/log/kubernetes/audit")
                .trim_end_matches('/'),
            file.unwrap_or("kube-apiserver-audit.log")
        ),
    };
    let retention = [
        "audit_log_maxage",
        "audit_log_maxbackups",
        "audit_log_maxsize",
    ];
    Audit {
        path: inside.with(path),
        retention: retention.map(|it| variables.take(it)),
        rules: variables.take("audit_policy_custom_rules"),
    }
    .carry_over(draft);
}

pub fn network(draft: &mut Draft, plugin: Tree) {
    match draft.text_of(&plugin).as_deref() {
        None => {}
        Some("none" | "cni") => draft.set_cluster("pod-network", plugin.with("none")),
        Some(name) => draft.leave(Reason::Addon, name),
    }
}

pub fn with_port(host: &str, port: &str) -> String {
    match host.contains(':') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}
