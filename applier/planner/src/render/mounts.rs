//! Keeps services from starting on an empty directory where their data should be mounted.
//!
//! These are drop-ins, so a member takes them without a restart.

use std::path::{Path, PathBuf};

use kbundle_protocol::{HEADER, HostFile, Part, PartKind, paths};

use super::unit::quote;
use crate::model::{DesiredState, JoinState, Node, RuntimeKind, data_dirs};

pub fn part(desired: &DesiredState, node: &Node) -> Part {
    let (kubelet, store, runtime) = (
        data_dirs::kubelet_directory(node.config()),
        data_dirs::store_directory(node.config()),
        &node.runtime,
    );
    let mut needed = vec![
        &*kubelet,
        Path::new(paths::KUBELET),
        Path::new(paths::PROGRAMS),
    ];
    let etcd = etcd_directory(desired, node);
    needed.extend(etcd.as_deref());
    let guard = format!(
        "[ ! -L {0} ] || [ -e {0} ] || {{ echo \"etcd's data is missing, and an empty etcd must not start: $(readlink {0})\"; exit 1; }}",
        paths::ETCD_GUARD
    );
    let guard = etcd
        .as_ref()
        .map(|_| format!("[Service]\nExecStartPre=/bin/sh -c {}\n", quote(&guard)));
    let mut files = vec![drop_in("kubelet", &needed, &guard.unwrap_or_default())];
    if matches!(runtime.kind, RuntimeKind::Bundled | RuntimeKind::Inherited) {
        files.push(drop_in(
            "containerd",
            &[&runtime.root, Path::new(paths::PROGRAMS)],
            "",
        ));
    }
    if runtime.kind != RuntimeKind::Named {
        files.push(drop_in("kbundle-images", &[&store], ""));
        files.push(drop_in("kbundle-registry", &[&store], ""));
    }
    let guarded = etcd_guard(desired, node).filter(|_| node.join_state == JoinState::Member);
    files.push(guarded.unwrap_or(HostFile::absent(paths::ETCD_GUARD)));
    Part {
        kind: PartKind::Mounts,
        files,
        service: None,
    }
}

/// `None` where the host runs no etcd.
fn etcd_directory(desired: &DesiredState, node: &Node) -> Option<PathBuf> {
    match node.join_state {
        JoinState::Member => node.facts().etcd.as_ref()?.directory.clone(),
        _ => {
            let is_stacked = desired.cluster.is_none_or(|cluster| cluster.etcd.is_some());
            (node.is_control_plane() && is_stacked).then(|| desired.settings.etcd_directory.clone())
        }
    }
}

/// The link to etcd's database, for a control plane whose etcd has run.
pub fn etcd_guard(desired: &DesiredState, node: &Node) -> Option<HostFile> {
    Some(HostFile::link(
        paths::ETCD_GUARD,
        etcd_directory(desired, node)?.join(paths::ETCD_DATABASE),
    ))
}

fn drop_in(service: &str, directories: &[&Path], rest: &str) -> HostFile {
    // systemd expands no variables here, so a dollar stays single.
    let word = |path: &&Path| quote(&path.to_string_lossy()).replace("$$", "$");
    let words = std::collections::BTreeSet::from_iter(directories.iter().map(word));
    HostFile::private(
        format!("/etc/systemd/system/{service}.service.d/05-kbundle-mounts.conf"),
        format!(
            "{HEADER}[Unit]\nRequiresMountsFor={}\n{rest}",
            Vec::from_iter(words).join(" ")
        ),
    )
}
