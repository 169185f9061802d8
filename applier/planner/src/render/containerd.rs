//! containerd's configuration and units.

use kbundle_bundles::Purpose;
use kbundle_manifests::inventory::CgroupDriver;
use kbundle_protocol::{HEADER, HostFile, Part, PartKind, Run, paths};
use serde_json::json;

use super::{
    artifacts,
    merge::{merge, merged},
    registry, selinux,
    unit::Unit,
};
use crate::model::{DesiredState, Node, RuntimeKind, data_dirs::store_directory};

pub fn part(desired: &DesiredState, node: &Node) -> Option<Part> {
    let files = match node.runtime.kind {
        RuntimeKind::Bundled => configuration(desired, node),
        RuntimeKind::Inherited => Vec::new(),
        RuntimeKind::Adopted | RuntimeKind::Named => return None,
    };
    Some(unit().with_files(PartKind::Containerd, files))
}

fn configuration(desired: &DesiredState, node: &Node) -> Vec<HostFile> {
    let runtime = &node.runtime;
    let sandbox = artifacts::image(desired, node, Purpose::Pause)
        .map(|image| image.name())
        .unwrap_or_default();
    let registry = registry::settings(desired, node);
    let mut containers = json!({
        "restrict_oom_score_adj": !node.facts().kernel.may_lower_oom_score,
        "cni": {"conf_dir": runtime.cni_config},
        "containerd": {"runtimes": {"runc": {
            "runtime_type": "io.containerd.runc.v2",
            "options": {"SystemdCgroup": runtime.cgroup_driver == CgroupDriver::Systemd},
        }}},
    });
    if selinux::confines(desired, node) {
        containers["enable_selinux"] = true.into();
    }
    let binary = desired
        .lock
        .binaries
        .iter()
        .find(|binary| binary.name == "containerd");
    let version = binary.map_or((1, 7), |binary| {
        (binary.version.major, binary.version.minor)
    });
    // Distributions' builds look for plugins elsewhere than upstream's, so the place is always named.
    let plugins = if version < (2, 1) {
        json!({"bin_dir": runtime.cni_plugins})
    } else {
        json!({"bin_dir": "", "bin_dirs": [runtime.cni_plugins]})
    };
    merge(&mut containers["cni"], plugins);
    let config = if version < (2, 0) {
        merge(
            &mut containers,
            json!({"sandbox_image": sandbox, "registry": registry}),
        );
        json!({"version": 2, "root": runtime.root, "plugins": {"io.containerd.grpc.v1.cri": containers}})
    } else {
        let mut images = json!({"pinned_images": {"sandbox": sandbox}, "registry": registry});
        // The transfer service unpacks only for the usual snapshotter.
        if version >= (2, 1)
            && runtime
                .snapshotter
                .as_deref()
                .is_some_and(|it| it != "overlayfs")
        {
            images["use_local_image_pull"] = true.into();
        }
        json!({"version": 3, "root": runtime.root, "plugins": {"io.containerd.cri.v1.runtime": containers, "io.containerd.cri.v1.images": images}})
    };
    let config = merged(
        config,
        node.config().merges.iter().map(|merge| &merge.containerd),
    );
    // Only a null could fail here: `nan` in a merged table. containerd then names the empty file's problem.
    let text = toml::to_string(&config)
        .unwrap_or_else(|error| format!("invalid merge.containerd: {error}"));

    let mut files = selinux::files(desired, node);
    // It may hold the registry's password.
    files.push(HostFile::private(
        paths::CONTAINERD_CONFIG,
        format!("{HEADER}{text}"),
    ));
    files
}

fn unit() -> Unit<'static> {
    Unit {
        name: "containerd.service",
        description: "containerd",
        order: &["After=network.target local-fs.target"],
        command: vec!["/usr/local/bin/containerd".to_owned()],
        variables: &[],
        settings: &[
            "Type=notify",
            "Restart=always",
            "RestartSec=2",
            // Containers outlive a restart, and their cgroups are theirs.
            "KillMode=process",
            "Delegate=yes",
            "TasksMax=infinity",
            "LimitNPROC=infinity",
            "LimitNOFILE=1048576",
            "OOMScoreAdjust=-999",
        ],
        run: Run::Always,
    }
}

pub fn image_restore(node: &Node) -> Option<Part> {
    let store = store_directory(node.config())
        .to_string_lossy()
        .into_owned();
    let unit = Unit {
        name: "kbundle-images.service",
        description: "kbundle: restore the bundle's images",
        order: &[
            "Wants=containerd.service",
            "After=containerd.service",
            "Before=kubelet.service",
        ],
        command: vec![paths::AGENT.to_owned(), "restore-images".to_owned(), store],
        variables: &[],
        settings: &["Type=oneshot"],
        run: Run::AtBoot,
    };
    (node.runtime.kind != RuntimeKind::Named)
        .then(|| unit.with_files(PartKind::ImageRestore, Vec::new()))
}
