//! Files by which an earlier install could steer a new node.

use std::path::{Path, PathBuf};

use super::reading::text;
use crate::host::files;

/// A drop-in hides those of its name in the later ones.
const UNITS: [&str; 5] = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"];

fn with_ending(directory: &str, endings: &[&str]) -> Vec<PathBuf> {
    let mut paths = files::entries(Path::new(directory));
    paths.retain(|path| endings.iter().any(|it| files::name_of(path).ends_with(it)));
    paths
}

pub fn command_drop_ins() -> Vec<PathBuf> {
    let mut found = Vec::new();
    for unit in ["kubelet", "containerd"] {
        let mut seen = Vec::new();
        for root in UNITS {
            for path in with_ending(
                &format!("{root}/systemd/system/{unit}.service.d"),
                &[".conf"],
            ) {
                let name = files::name_of(&path).to_owned();
                let sets_command = |line: &str| {
                    line.split('=')
                        .next()
                        .is_some_and(|key| key.trim() == "ExecStart")
                };
                if !seen.contains(&name) && text(&path).lines().any(sets_command) {
                    found.push(path);
                }
                seen.push(name);
            }
        }
    }
    found
}

pub fn pod_networks() -> Vec<PathBuf> {
    with_ending("/etc/cni/net.d", &[".conf", ".conflist", ".json"])
}
