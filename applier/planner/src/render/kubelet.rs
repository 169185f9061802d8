//! The kubelet's unit, and the settings that differ from node to node.

use std::path::Path;

use kbundle_protocol::{Content, HEADER, HostFile, Part, PartKind, Run, paths};
use serde_json::{Value, json};

use super::{
    cis,
    files::joined,
    merge::{merge, merged},
    unit::Unit,
};
use crate::{
    model::{DesiredState, Node, data_dirs::kubelet_directory},
    text,
};

/// The kubelet lays what it finds here over the configuration that kubeadm gives the whole cluster.
pub const DROP_INS: &str = "/etc/kbundle/kubelet.conf.d";
pub const PACKAGED_DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/10-kubeadm.conf";
const RESOLVER: &str = "/etc/kbundle/resolv.conf";
pub const PROGRAM: &str = "/usr/local/bin/kubelet";

pub fn config(desired: &DesiredState, node: &Node) -> Value {
    let facts = node.facts();
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": node.runtime.cgroup_driver,
        "resolvConf": facts.resolver.file.as_deref().unwrap_or(Path::new(RESOLVER)),
    });
    if let (Some(_), Some(fields)) = (node.adopted_config(), config.as_object_mut()) {
        // An adopted kubelet works as it is set.
        fields.retain(|key, _| key != "cgroupDriver" && key != "resolvConf");
    }
    if facts.kernel.shared {
        // The swap that a container sees is its machine's.
        config["failSwapOn"] = false.into();
    }
    if !facts.kernel.cgroup_v2 && desired.minor().refuses_cgroup_v1() {
        config["failCgroupV1"] = false.into();
    }
    if cis::is_on(desired) {
        merge(&mut config, cis::kubelet());
    }
    merged(
        config,
        node.config().merges.iter().map(|merge| &merge.kubelet),
    )
}

pub fn tolerates_swap(desired: &DesiredState, node: &Node) -> bool {
    let mut flags = node.config().kubelet_args.iter();
    config(desired, node)["failSwapOn"] == false
        || flags.any(|(flag, value)| flag.as_str() == "fail-swap-on" && value.0 == "false")
}

/// Whether this is one of cAdvisor's flags, which kubelets refuse from 1.37 on.
fn is_cadvisors(flag: &str) -> bool {
    let starts = [
        "--application-metrics-",
        "--boot-id-file",
        "--container-hints",
        "--containerd",
        "--enable-load-reader",
        "--event-storage-",
        "--global-housekeeping-",
        "--log-cadvisor-",
        "--machine-id-file",
        "--storage-driver-",
    ];
    starts.iter().any(|start| flag.starts_with(start))
}

pub fn part(desired: &DesiredState, node: &Node) -> Part {
    let resolver = &node.facts().resolver;
    let servers = if resolver.servers.is_empty() {
        &desired.settings.record.name_servers
    } else {
        &resolver.servers
    };
    let servers: String = servers
        .iter()
        .map(|server| format!("nameserver {server}\n"))
        .collect();
    let mut files = vec![
        HostFile::private(paths::KUBELET_CONFIG, text::json(&config(desired, node))),
        // This masks the drop-in of kubeadm's packages, which would put its own command in place of the unit's.
        if cis::is_on(desired) {
            HostFile::private(PACKAGED_DROP_IN, HEADER.to_owned())
        } else {
            HostFile::public(PACKAGED_DROP_IN, HEADER.to_owned())
        },
        match resolver.file {
            None => HostFile::public(RESOLVER, format!("{HEADER}{servers}")),
            Some(_) => HostFile::absent(RESOLVER),
        },
    ];

    if !node.is_control_plane() {
        // Without this directory the kubelet logs an error every second.
        files.push(HostFile::private(paths::MANIFESTS_KEEPER, String::new()));
    }

    let mut command = vec![
        PROGRAM.to_owned(),
        "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf".to_owned(),
        "--kubeconfig=/etc/kubernetes/kubelet.conf".to_owned(),
        "--config=/var/lib/kubelet/config.yaml".to_owned(),
        format!("--config-dir={DROP_INS}"),
        format!("--root-dir={}", kubelet_directory(node.config()).display()),
        format!("--hostname-override={}", node.name),
        format!("--node-ip={}", joined(&node.ips)),
    ];
    command.extend(
        node.inherited_kubelet_flags()
            .filter(|flag| desired.minor().has_cadvisor_flags() || !is_cadvisors(flag))
            .cloned(),
    );
    command.extend(
        node.config()
            .kubelet_args
            .iter()
            .map(|(flag, value)| format!("--{flag}={}", value.0)),
    );
    let unit = Unit {
        name: "kubelet.service",
        description: "kubelet",
        order: &[
            "Wants=network-online.target kbundle-upkeep.service",
            "After=network-online.target kbundle-upkeep.service kbundle-vip.service containerd.service",
            // Until kubeadm has written this, there is nothing to run.
            "ConditionPathExists=/var/lib/kubelet/config.yaml",
        ],
        command,
        variables: &["KUBELET_KUBEADM_ARGS"],
        settings: &[
            "EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env",
            "Restart=always",
            "RestartSec=2",
        ],
        run: Run::OnceJoined,
    };
    let mut part = unit.with_files(PartKind::Kubelet, files);
    if let (
        true,
        Some(HostFile {
            content: Content::Text { mode, .. },
            ..
        }),
    ) = (cis::is_on(desired), part.files.last_mut())
    {
        *mode = 0o600;
    }
    part
}
