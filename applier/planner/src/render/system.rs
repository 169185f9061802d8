//! What the kernel must have: modules, sysctls, routes, and the API's name.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use kbundle_manifests::inventory::KubeProxy;
use kbundle_protocol::{
    ApiName, HEADER, HostFile, Network, Part, PartKind, Run, Service, SystemSettings, paths,
};

use super::{cis, extras, kubelet, unit::Unit};
use crate::model::{DesiredState, Node, facts_request};

pub const UNIT: &str = "kbundle-upkeep.service";

fn settings(desired: &DesiredState, node: &Node) -> SystemSettings {
    let (settings, kernel) = (&desired.settings, &node.facts().kernel);
    let vip = settings.record.vip.filter(|_| !node.is_control_plane());
    let uses_ipvs = vip.is_some() || settings.record.kube_proxy == KubeProxy::Ipvs;
    let wanted = |module: &&str| {
        !kernel.shared
            && extras::has_module(desired, node, module)
            && (uses_ipvs || !module.starts_with("ip_vs"))
    };
    let modules: Vec<_> = facts_request::MODULES
        .into_iter()
        .filter(wanted)
        .map(str::to_owned)
        .collect();

    // kubeadm asks for IPv4 forwarding whatever the cluster's family.
    let mut sysctls = vec![
        ("net.ipv4.ip_forward", "1"),
        ("net.bridge.bridge-nf-call-iptables", "1"),
    ];
    if settings.families().contains(&true) {
        sysctls.extend([
            ("net.ipv6.conf.all.forwarding", "1"),
            ("net.ipv6.conf.default.forwarding", "1"),
            ("net.bridge.bridge-nf-call-ip6tables", "1"),
        ]);
    }
    if cis::is_on(desired) {
        sysctls.extend(cis::SYSCTLS);
    }
    let mut sysctls: BTreeMap<_, _> = sysctls
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect();

    if settings.families().contains(&true) {
        // With forwarding on, the kernel would drop the addresses and routes that routers advertise.
        let own = |name: &&String| {
            node.facts()
                .addresses
                .iter()
                .any(|it| it.interface == **name)
        };
        let key = |name: &String| format!("net.ipv6.conf.{}.accept_ra", name.replace('.', "/"));
        sysctls.extend(
            kernel
                .hears_routers
                .iter()
                .filter(own)
                .map(|name| (key(name), "2".to_owned())),
        );
    }
    let network = Network {
        node_ips: node.ips.clone(),
        virtual_ranges: settings
            .service_cidrs
            .iter()
            .copied()
            .chain(vip.map(IpNet::from))
            .collect(),
        masquerade: if settings.has_default_network() {
            settings.pod_cidrs.clone()
        } else {
            Vec::new()
        },
        pod_routes: Vec::new(),
        pod_sources: None,
    };
    let swap_off = node.adopted_config().is_none() && !kubelet::tolerates_swap(desired, node);
    SystemSettings {
        modules,
        sysctls,
        swap_off,
        borrowed_name_servers: Some(settings.record.name_servers.clone()),
        network,
    }
}

/// The settings in words, for the plan.
pub fn changes(desired: &DesiredState, node: &Node) -> Vec<String> {
    let SystemSettings {
        modules,
        sysctls,
        swap_off,
        network,
        ..
    } = settings(desired, node);
    let modules = (!modules.is_empty()).then(|| format!("load {}", modules.join(", ")));
    let swap = (swap_off && node.facts().kernel.swap).then(|| "turn swap off".to_owned());
    let sysctls = sysctls
        .iter()
        .map(|(key, value)| format!("set {key} = {value}"));
    let routes = network
        .virtual_ranges
        .iter()
        .map(|range| format!("route {range}"));
    modules
        .into_iter()
        .chain(swap)
        .chain(sysctls)
        .chain(routes)
        .collect()
}

pub fn part(desired: &DesiredState, node: &Node) -> Part {
    let wanted = settings(desired, node);
    let mut files = vec![
        HostFile::public(
            "/etc/modules-load.d/kbundle.conf",
            format!("{HEADER}{}\n", wanted.modules.join("\n")),
        ),
        HostFile::public(
            "/etc/sysctl.d/99-kbundle.conf",
            wanted
                .sysctls
                .iter()
                .fold(HEADER.to_owned(), |text, (key, value)| {
                    text + &format!("{key} = {value}\n")
                }),
        ),
    ];
    if node.facts().active_units.contains("NetworkManager.service") {
        let patterns = [
            kbundle_protocol::BRIDGE,
            "veth*",
            "kube-ipvs0",
            "cali*",
            "tunl*",
            "vxlan.calico",
            "flannel*",
            "cilium_*",
            "lxc*",
        ];
        let devices = patterns
            .map(|pattern| format!("interface-name:{pattern}"))
            .join(";");
        let text = format!("{HEADER}[keyfile]\nunmanaged-devices+={devices}\n");
        files.push(HostFile::public(paths::NETWORK_MANAGER_CONFIG, text));
    }
    if node.adopted_config().is_none() {
        // A proxy that the site sets for its services would take the kubelet's requests to the API.
        let text = format!("{HEADER}[Service]\nUnsetEnvironment=HTTPS_PROXY https_proxy\n");
        files.push(HostFile::private(
            "/etc/systemd/system/kubelet.service.d/05-kbundle-environment.conf",
            text,
        ));
    }
    files.push(HostFile::stored(paths::SYSTEM_SETTINGS, wanted));

    let unit = Unit {
        name: UNIT,
        description: "kbundle: routes, sysctls, the API's name and etcd's guard",
        order: &[
            "Wants=network-online.target",
            "After=network-online.target systemd-sysctl.service cloud-init.service cloud-init-network.service",
        ],
        command: [paths::AGENT, "upkeep"].map(str::to_owned).into(),
        variables: &[],
        settings: &["Type=notify", "Restart=always", "RestartSec=2"],
        run: Run::Upkeep,
    };
    unit.with_files(PartKind::System, files)
}

/// A further file for the upkeep service.
pub fn upkeep_part(kind: PartKind, file: HostFile) -> Part {
    Part {
        kind,
        files: vec![file],
        service: Some(Service {
            unit: UNIT.to_owned(),
            run: Run::Upkeep,
        }),
    }
}

pub fn api_name(desired: &DesiredState, address: IpAddr) -> Part {
    upkeep_part(
        PartKind::ApiName,
        HostFile::stored(
            paths::API_NAME,
            ApiName {
                name: desired.settings.endpoint.host.clone(),
                address,
            },
        ),
    )
}
