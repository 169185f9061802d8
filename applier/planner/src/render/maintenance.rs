//! The service by which a control plane renews its certificates, backs up, defragments etcd and holds the floating IP.

use kbundle_manifests::Check;
use kbundle_protocol::{
    BackupPolicy, CERTIFICATE_LIFE, HostFile, MAINTAINER, Maintenance, Part, PartKind, Reserve,
    Run, paths,
};

use super::{kubeadm, unit::Unit};
use crate::{
    checks::disk,
    kube::Overlay,
    model::{DesiredState, Node, data_dirs},
};

fn settings(desired: &DesiredState, node: &Node) -> Maintenance {
    let config =
        Overlay::wanted(desired).onto(&desired.settings.record.applied, &desired.kubeadm_config);
    let life = config["certificateValidityPeriod"]
        .as_str()
        .and_then(|it| humantime::parse_duration(it).ok());
    let usual = if desired.settings.is_created() {
        kubeadm::ALGORITHM
    } else {
        "RSA-2048"
    };
    let backups = &desired.inventory.backups;
    Maintenance {
        certificate_life: life.unwrap_or(CERTIFICATE_LIFE).as_secs(),
        algorithm: config["encryptionAlgorithm"]
            .as_str()
            .unwrap_or(usual)
            .to_owned(),
        patches: kubeadm::patches(desired, node).map(str::to_owned),
        backups: BackupPolicy {
            directory: backups.directory.clone(),
            interval: backups.interval.as_secs(),
            keep: backups.keep,
            reserve: if node.waives(Check::Disk) {
                Reserve::default()
            } else {
                disk::reserve(node.config())
            },
            watched: vec![
                data_dirs::kubelet_directory(node.config()),
                node.runtime.root.clone(),
            ],
        },
        floating_ip: desired.inventory.cluster.floating_ip,
    }
}

pub fn part(desired: &DesiredState, node: &Node) -> Option<Part> {
    let store = data_dirs::store_directory(node.config());
    let unit = Unit {
        name: MAINTAINER,
        description: "kbundle: certificates, backups, etcd's defragmentation and the floating IP",
        order: &["After=kbundle-upkeep.service kubelet.service"],
        command: [paths::AGENT, "maintain", &store.to_string_lossy()]
            .map(str::to_owned)
            .into(),
        variables: &[],
        settings: &[
            "Restart=always",
            "RestartSec=1",
            "RuntimeDirectory=kbundle-maintenance",
        ],
        run: Run::Always,
    };
    node.is_control_plane().then(|| {
        unit.with_files(
            PartKind::Maintenance,
            vec![HostFile::stored(
                paths::MAINTENANCE,
                settings(desired, node),
            )],
        )
    })
}
