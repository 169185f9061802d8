//! The kubelet's unit, and the settings that differ from node to node.

use std::path::Path;

use kbundle_protocol::{Content, HEADER, HostFile, Part, PartKind, ResolverFile, Run, paths};
use serde_json::{Value, json};

use super::{
    cis,
    files::joined,
    merge::{merge, merged},
    unit::Unit,
};
use crate::{
    model::{DesiredState, JoinState, Node, data_dirs::kubelet_directory},
    text,
};

/// The kubelet lays what it finds here over the configuration that kubeadm gives the whole cluster.
pub const DROP_INS: &str = "/etc/kbundle/kubelet.conf.d";
pub const PACKAGED_DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/10-kubeadm.conf";
/// The first release wrote this on hosts without a usable file of their own.
const FIXED_RESOLVER: &str = "/etc/kbundle/resolv.conf";
pub const PROGRAM: &str = "/usr/local/bin/kubelet";

/// Whether its kubelet runs on, unless its settings change.
fn runs_on(desired: &DesiredState, node: &Node) -> bool {
    let running = node.object.and_then(|it| it.kubelet_version());
    node.join_state == JoinState::Member && running.is_none_or(|it| it == desired.lock.kubernetes)
}

/// No kubelet is restarted only to change a file that still serves.
fn resolver<'a>(desired: &DesiredState, node: &'a Node) -> &'a Path {
    match &node.facts().resolver.in_use {
        Some((path, ResolverFile::Current)) if runs_on(desired, node) => path,
        _ => Path::new(paths::POD_RESOLVER),
    }
}

pub fn config(desired: &DesiredState, node: &Node) -> Value {
    let facts = node.facts();
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": node.runtime.cgroup_driver,
        "resolvConf": resolver(desired, node),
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
    if desired.minor().verifies_image_credentials() {
        // One pull that was cut off, or made with a secret, would stop every pod that may not pull that image.
        config["imagePullCredentialsVerificationPolicy"] = "NeverVerify".into();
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
    let config = config(desired, node);
    let follows_resolver = config["resolvConf"] == paths::POD_RESOLVER;
    let keeps_fixed = !follows_resolver
        && runs_on(desired, node)
        && node
            .facts()
            .receipt
            .paths
            .contains_key(Path::new(FIXED_RESOLVER));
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
        HostFile::private(paths::KUBELET_CONFIG, text::json(&config)),
        // This masks the drop-in of kubeadm's packages, which would put its own command in place of the unit's.
        if cis::is_on(desired) {
            HostFile::private(PACKAGED_DROP_IN, HEADER.to_owned())
        } else {
            HostFile::public(PACKAGED_DROP_IN, HEADER.to_owned())
        },
        match keeps_fixed {
            true => HostFile::public(FIXED_RESOLVER, format!("{HEADER}{servers}")),
            false => HostFile::absent(FIXED_RESOLVER),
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
    if follows_resolver && !desired.minor().reads_resolver_from_drop_ins() {
        command.push(format!("--resolv-conf={}", paths::POD_RESOLVER));
    }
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
