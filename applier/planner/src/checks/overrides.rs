//! Whether flags and merges contradict a fixed setting, or put data where it would be lost.

use std::path::Path;

use kbundle_manifests::{
    Check,
    inventory::{API_PORT, KubeProxy},
};
use kbundle_protocol::{Content, Flag, Mount, PartKind, host_path, paths, section_of};
use serde_json::{Value, json};

use crate::{
    diff::{
        NodeDiff,
        change::{API_SERVER, ETCD},
    },
    kube::{
        Overlay,
        objects::{items, text},
    },
    model::{DesiredState, JoinState, data_dirs},
    problem::Problem,
    render::{joined, kubelet},
};

const CONTROLLER_MANAGER: &str = "kube-controller-manager";
/// With another value, the cluster would look for its data where there is none.
const STORAGE_FLAGS: [(&str, &str); 4] = [
    (ETCD, "data-dir"),
    (ETCD, "wal-dir"),
    (API_SERVER, "etcd-prefix"),
    (API_SERVER, "etcd-servers"),
];
/// kubeadm sets these for each control plane, and one value cannot suit all.
const NODE_FLAGS: [(&str, &str); 8] = [
    (ETCD, "advertise-client-urls"),
    (ETCD, "config-file"),
    (ETCD, "force-new-cluster"),
    (ETCD, "initial-advertise-peer-urls"),
    (ETCD, "initial-cluster"),
    (ETCD, "initial-cluster-state"),
    (ETCD, "name"),
    (API_SERVER, "advertise-address"),
];

fn refusal(cause: String, remedy: impl std::fmt::Display) -> Problem {
    Problem::new(Check::FixedSetting, cause, remedy)
}

/// `key` is the inventory's own for that setting, if it has one.
fn contradiction(what: &str, given: &str, fixed: &str, key: &str) -> Option<Problem> {
    let remedy = match key {
        "" => "take it out of the inventory".to_owned(),
        key => format!(
            "take it out of the inventory; `{key}` sets that, before the cluster or the node is made"
        ),
    };
    (given != fixed).then(|| {
        refusal(
            format!("the inventory sets {what} to {given}, which contradicts {fixed}"),
            remedy,
        )
    })
}

/// The last of that name, or for etcd its variable.
fn value_of(config: &Value, component: &str, name: &str) -> Option<String> {
    let flag = Flag::listed(config, component)
        .into_iter()
        .rfind(|flag| flag.name == name);
    let variable = format!("ETCD_{}", name.to_uppercase().replace('-', "_"));
    let variables = items(
        &config
            .pointer(section_of(component))
            .unwrap_or(&Value::Null)["extraEnvs"],
    );
    flag.map(|flag| flag.value).or_else(|| {
        Some(text(&variables.iter().find(|it| it["name"] == variable)?["value"]).to_owned())
    })
}

pub fn check(desired: &DesiredState) -> Vec<Problem> {
    let (settings, wanted, applied) = (
        &desired.settings,
        Overlay::wanted(desired),
        &desired.settings.record.applied,
    );
    let (pods, services) = (joined(&settings.pod_cidrs), joined(&settings.service_cidrs));
    let etcd_directory = settings.etcd_directory.display().to_string();
    // What is in force has been shown to work.
    let new_value = |component, name| {
        value_of(&wanted.cluster, component, name)
            .filter(|it| Some(it) != value_of(&applied.cluster, component, name).as_ref())
    };
    let mut problems = Vec::new();

    let port = API_PORT.to_string();
    let flags = [
        (ETCD, "data-dir", &etcd_directory, "cluster.etcd.data-dir"),
        (API_SERVER, "secure-port", &port, ""),
        (
            API_SERVER,
            "service-cluster-ip-range",
            &services,
            "cluster.service-cidr",
        ),
        (
            CONTROLLER_MANAGER,
            "cluster-cidr",
            &pods,
            "cluster.pod-cidr",
        ),
        (
            CONTROLLER_MANAGER,
            "service-cluster-ip-range",
            &services,
            "cluster.service-cidr",
        ),
    ];
    for (component, name, fixed, key) in flags {
        problems.extend(new_value(component, name).and_then(|given| {
            contradiction(&format!("{component}'s --{name}"), &given, fixed, key)
        }));
    }
    for (component, name) in NODE_FLAGS
        .into_iter()
        .filter(|&(component, name)| new_value(component, name).is_some())
    {
        problems.push(refusal(
            format!("the inventory sets {component}'s --{name}, which is each control plane's own"),
            "take it out of the inventory",
        ));
    }
    for (component, name) in STORAGE_FLAGS
        .into_iter()
        .filter(|_| desired.cluster.is_some())
    {
        let default = (name == "data-dir").then(|| etcd_directory.clone());
        let in_force = value_of(&desired.kubeadm_config, component, name).or(default.clone());
        let next = value_of(
            &wanted.onto(applied, &desired.kubeadm_config),
            component,
            name,
        )
        .or(default.clone());
        // A directory that contradicts the cluster's is reported above.
        if next != in_force && (default.is_none() || next == default) {
            let cause = format!(
                "the inventory changes {component}'s --{name}, and the cluster's data would not follow"
            );
            problems.push(refusal(cause, "put it back as it was; etcd's data moves only with `kbundle backup` and `kbundle restore`"));
        }
    }
    problems.extend(unmounted_data(desired, &wanted.cluster));

    let proxy_mode = match settings.record.kube_proxy {
        KubeProxy::None => None,
        mode => Some(text(&json!(mode)).to_owned()),
    };
    let settings_of_proxy = [
        ("mode", proxy_mode, "cluster.kube-proxy"),
        ("clusterCIDR", Some(pods.clone()), "cluster.pod-cidr"),
    ];
    for (name, fixed, key) in settings_of_proxy
        .into_iter()
        .filter(|(name, ..)| wanted.kube_proxy[name] != applied.kube_proxy[name])
    {
        let given = wanted.kube_proxy[name].as_str().zip(fixed);
        problems.extend(given.and_then(|(given, fixed)| {
            contradiction(&format!("merge.kube-proxy.{name}"), given, &fixed, key)
        }));
    }

    // In a cluster that exists, these are compared with its own configuration.
    let merges = [
        ("/certificatesDir", format!("{}/pki", paths::KUBERNETES), ""),
        ("/clusterName", settings.name.clone(), "cluster.name"),
        (
            "/controlPlaneEndpoint",
            settings.endpoint.to_string(),
            "cluster.endpoint",
        ),
        (
            "/etcd/local/dataDir",
            etcd_directory,
            "cluster.etcd.data-dir",
        ),
        (
            "/kubernetesVersion",
            format!("v{}", desired.lock.kubernetes),
            "",
        ),
        (
            "/networking/dnsDomain",
            settings.dns_domain.clone(),
            "cluster.dns-domain",
        ),
        ("/networking/podSubnet", pods, "cluster.pod-cidr"),
        (
            "/networking/serviceSubnet",
            services,
            "cluster.service-cidr",
        ),
    ];
    for (pointer, fixed, key) in merges
        .into_iter()
        .filter(|_| desired.cluster.is_none() && !desired.is_restore())
    {
        let given = wanted.cluster.pointer(pointer).and_then(Value::as_str);
        problems.extend(given.and_then(|given| {
            contradiction(
                &format!("merge.cluster{}", pointer.replace('/', ".")),
                given,
                &fixed,
                key,
            )
        }));
    }
    problems
}

/// What a container writes outside its mounts goes with it.
fn unmounted_data(desired: &DesiredState, wanted: &Value) -> Vec<Problem> {
    let mut lost = Vec::new();
    let is_beside_the_data = |path: &str| {
        Path::new(path).starts_with(&desired.settings.etcd_directory) && !path.contains("/..")
    };
    let wal = value_of(wanted, ETCD, "wal-dir");
    let is_new = desired.cluster.is_none() && wal.as_deref().is_some_and(is_beside_the_data);
    let apart = is_new.then(|| {
        refusal(
            "etcd's --wal-dir would put its log where a restore and a reset do not look".to_owned(),
            "take it out, and put `cluster.etcd.data-dir` on the fast disk",
        )
    });
    lost.extend(
        wal.filter(|path| !is_beside_the_data(path))
            .map(|path| ("etcd's --wal-dir", path)),
    );
    let mut mounts = [
        Mount::listed(wanted, API_SERVER),
        Mount::listed(&desired.kubeadm_config, API_SERVER),
    ]
    .concat();
    mounts.retain(|mount| !mount.read_only);
    let log = value_of(wanted, API_SERVER, "audit-log-path")
        .filter(|path| !["", "-"].contains(&&**path) && !path.starts_with("/dev/"));
    lost.extend(
        log.filter(|path| host_path(&mounts, path.as_ref()).is_none())
            .map(|path| ("kube-apiserver's --audit-log-path", path)),
    );
    let problem = |(what, path)| {
        let cause = format!("{what}, {path}, lies inside the container, where a restart loses it");
        refusal(
            cause,
            "keep etcd's files in `cluster.etcd.data-dir`, and give the audit log's whole path under [cluster.api-server.args]",
        )
    };
    lost.into_iter().map(problem).chain(apart).collect()
}

pub fn check_node(desired: &DesiredState, diff: &NodeDiff) -> Vec<Problem> {
    let node = diff.node;
    let merged = |pick: fn(&kbundle_manifests::inventory::HostMerge) -> [&toml::Table; 2]| {
        Vec::from_iter(
            node.config()
                .merges
                .iter()
                .flat_map(pick)
                .map(|table| json!(table)),
        )
    };
    let registrations = merged(|merge| [&merge.init, &merge.join]);
    let extra = registrations
        .iter()
        .flat_map(|it| items(&it["nodeRegistration"]["kubeletExtraArgs"]));
    let extra = extra.filter_map(|flag| serde_json::from_value(flag.clone()).ok());
    let listed = node.config().kubelet_args.iter().map(|(name, value)| Flag {
        name: name.to_string(),
        value: value.0.clone(),
    });
    let flags = Vec::from_iter(extra.chain(listed));
    let fixed = [
        (
            "cluster-domain",
            "clusterDomain",
            desired.settings.dns_domain.clone(),
            "cluster.dns-domain",
        ),
        (
            "container-runtime-endpoint",
            "containerRuntimeEndpoint",
            node.runtime.endpoint(),
            "cri-socket",
        ),
        ("hostname-override", "", node.name.to_string(), "name"),
        ("node-ip", "", joined(&node.ips), "node-ip"),
        (
            "root-dir",
            "",
            data_dirs::kubelet_directory(node.config())
                .display()
                .to_string(),
            "dirs.kubelet",
        ),
    ];
    let (config, mut problems) = (kubelet::config(desired, node), Vec::new());
    let is_new = node.join_state != JoinState::Member || diff.drifted(PartKind::Kubelet).is_some();
    for (name, field, fixed, key) in fixed.iter().filter(|_| is_new) {
        let is_in_force = |flag: &Flag| {
            node.kubernetes_files().is_some_and(|it| {
                it.kubelet_command
                    .contains(&format!("--{name}={}", flag.value))
            })
        };
        let given = flags
            .iter()
            .filter(|flag| flag.name == *name && !is_in_force(flag));
        problems.extend(given.filter_map(|flag| {
            contradiction(&format!("the kubelet's --{name}"), &flag.value, fixed, key)
        }));
        problems.extend(
            config[field].as_str().and_then(|given| {
                contradiction(&format!("merge.kubelet.{field}"), given, fixed, key)
            }),
        );
    }
    for registration in registrations
        .iter()
        .filter(|_| node.join_state != JoinState::Member)
    {
        let mut fixed = vec![
            (
                "nodeRegistration.name".to_owned(),
                node.name.to_string(),
                "name",
            ),
            (
                "nodeRegistration.criSocket".to_owned(),
                node.runtime.endpoint(),
                "cri-socket",
            ),
        ];
        for endpoint in ["localAPIEndpoint", "controlPlane.localAPIEndpoint"]
            .iter()
            .filter(|_| node.is_control_plane())
        {
            fixed.push((
                format!("{endpoint}.advertiseAddress"),
                node.ip().to_string(),
                "node-ip",
            ));
            fixed.push((
                format!("{endpoint}.bindPort"),
                kbundle_manifests::inventory::API_PORT.to_string(),
                "",
            ));
        }
        for (field, fixed, key) in fixed {
            let given = field
                .split('.')
                .fold(registration, |value, key| &value[key]);
            let given = given
                .as_str()
                .map(str::to_owned)
                .or(given.as_u64().map(|it| it.to_string()));
            problems.extend(given.and_then(|given| contradiction(&field, &given, &fixed, key)));
        }
    }
    problems.extend(moved_runtime_state(diff).filter(|_| node.join_state == JoinState::Member));
    problems
}

/// containerd would lose track of the pods that run, and start each a second time.
fn moved_runtime_state(diff: &NodeDiff) -> Option<Problem> {
    let (part, drift) = diff.drifted(PartKind::Containerd)?;
    let path = Path::new(paths::CONTAINERD_CONFIG);
    let Content::Text { text, .. } = &part.files.iter().find(|file| file.path == path)?.content
    else {
        return None;
    };
    let [old, new] =
        [drift.texts.get(path)?, text].map(|text| toml::from_str::<Value>(text.expose()).ok());
    let (old, new) = old.zip(new)?;
    let defaults = [
        ("/state", "/run/containerd"),
        ("/grpc/address", paths::CONTAINERD_SOCKET),
        (
            "/plugins/io.containerd.server.v1.grpc/address",
            paths::CONTAINERD_SOCKET,
        ),
    ];
    let moved = defaults.into_iter().find(|(pointer, default)| {
        let default = Value::from(*default);
        old.pointer(pointer).unwrap_or(&default) != new.pointer(pointer).unwrap_or(&default)
    })?;
    let cause = format!(
        "the inventory changes merge.containerd{}",
        moved.0.replace('/', ".")
    );
    Some(refusal(
        cause,
        "put it back as it was; to change it, first take the node out with `kbundle remove`",
    ))
}
