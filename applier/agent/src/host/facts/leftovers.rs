//! What an earlier install could steer a new node by.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kbundle_protocol::{Leftovers, paths};
use serde_json::Value;

use super::reading::text;
use crate::{
    host::{command, files},
    net::routes,
    reset::node,
};

/// A drop-in hides those of its name in the later ones.
const UNITS: [&str; 5] = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"];

pub fn find() -> Result<Leftovers> {
    let mut found = Leftovers {
        command_drop_ins: command_drop_ins(),
        pod_networks: with_ending("/etc/cni/net.d", &[".conf", ".conflist", ".json"]),
        static_pods: static_pods(),
        ..Leftovers::default()
    };
    // A node's are large, and the probe judges them.
    if !node::is_in_a_cluster() {
        found.routes = routes::foreign()?;
        found.ruleset = command::run("nft", &["--terse", "list", "ruleset"]).unwrap_or_default();
    }
    Ok(found)
}

/// The kubelet runs every file there, whatever its ending, unless its name starts with a dot.
fn static_pods() -> Vec<(PathBuf, String)> {
    let pod = |path: PathBuf| {
        let is_kubeadms = paths::COMPONENTS
            .iter()
            .any(|it| paths::manifest(it) == path);
        if is_kubeadms || files::name_of(&path).starts_with('.') || !path.is_file() {
            return None;
        }
        let metadata = &yaml_serde::from_str::<Value>(&text(&path)).ok()?["metadata"];
        Some((
            path,
            format!(
                "{}/{}",
                metadata["namespace"].as_str()?,
                metadata["name"].as_str()?
            ),
        ))
    };
    files::entries(&Path::new(paths::KUBERNETES).join("manifests"))
        .into_iter()
        .filter_map(pod)
        .collect()
}

fn with_ending(directory: &str, endings: &[&str]) -> Vec<PathBuf> {
    let mut paths = files::entries(Path::new(directory));
    paths.retain(|path| endings.iter().any(|it| files::name_of(path).ends_with(it)));
    paths
}

fn command_drop_ins() -> Vec<PathBuf> {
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
