//! What an earlier install could steer a new node by.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kbundle_protocol::{Leftovers, StrayPod, paths};
use serde_json::Value;

use super::{drop_ins, reading::text};
use crate::{
    host::{command, files},
    net::{self, routes},
    reset::node,
};

pub fn find() -> Result<Leftovers> {
    let mut found = Leftovers {
        drop_ins: drop_ins::find(),
        pod_networks: with_ending(paths::CNI_CONFIGS, &[".conf", ".conflist", ".json"]),
        static_pods: static_pods(),
        ..Leftovers::default()
    };
    // A node's are large, and the probe judges them.
    if !node::is_in_a_cluster() {
        let print =
            |program, arguments: &[&str]| command::run(program, arguments).unwrap_or_default();
        (found.routes, found.dead_ends) = routes::foreign()?;
        for family in ["-4", "-6"] {
            let routes = print("ip", &[family, "route", "show", "table", "all"]);
            found
                .policy_routing
                .push((print("ip", &[family, "rule"]), routes));
        }
        found.ruleset = print("nft", &["--terse", "list", "ruleset"]);
        found.stale_iptables = net::stale_service_rules();
        found.default_proxy = drop_ins::default_proxy();
    }
    Ok(found)
}

/// The kubelet runs every file there, whatever its ending, unless its name starts with a dot.
fn static_pods() -> Vec<StrayPod> {
    let pod = |path: PathBuf| {
        let is_kubeadms = paths::COMPONENTS
            .iter()
            .any(|it| paths::manifest(it) == path);
        if is_kubeadms || files::name_of(&path).starts_with('.') || !path.is_file() {
            return None;
        }
        let content = text(&path);
        let metadata = &yaml_serde::from_str::<Value>(&content).ok()?["metadata"];
        let namespace = metadata["namespace"].as_str().unwrap_or("default");
        let words = content.split(|it: char| !it.is_ascii_hexdigit() && !".:".contains(it));
        let address = |word: &str| word.parse().ok().or(word.split(':').next()?.parse().ok());
        Some(StrayPod {
            name: format!("{namespace}/{}", metadata["name"].as_str()?),
            addresses: words.filter_map(address).collect(),
            path,
        })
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
