//! What a node keeps copies of before it gets other programs.

use std::path::PathBuf;

use anyhow::Result;
use kbundle_planner::diff::NodeDiff;
use kbundle_protocol::{Checkpoint, PartKind, Release, Rollback, Unfinished, paths};

use crate::{steps::context::ApplyContext, transport::Agent};

pub const SERVICES: [PartKind; 2] = [PartKind::Containerd, PartKind::Kubelet];

/// What `kubeadm upgrade` rewrites for the new kubelet.
const KUBELET_FILES: [&str; 3] = [
    paths::KUBEADM_KUBELET_CONFIG,
    "/var/lib/kubelet/instance-config.yaml",
    paths::KUBEADM_FLAGS,
];

/// All that decides which kubelet and runtime a node runs, and how.
pub fn replaced_paths(diff: &NodeDiff) -> Vec<PathBuf> {
    let generation = &diff.artifacts.generation;
    let plugins = generation
        .plugins()
        .filter(|(_, file)| diff.findings.new_programs.contains(&file.path));
    let files = SERVICES
        .into_iter()
        .filter_map(|name| diff.part(name))
        .flat_map(|part| &part.files);
    let mut paths = vec![PathBuf::from(paths::CURRENT)];
    paths.extend(KUBELET_FILES.map(PathBuf::from));
    paths.extend(generation.links().map(|(link, _)| link));
    paths.extend(plugins.map(|(path, _)| path));
    paths.extend(files.map(|file| file.path.clone()));
    paths
}

pub async fn take(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    run.agent(diff.node)
        .call(Checkpoint {
            change: Unfinished::Programs,
            paths: replaced_paths(diff),
        })
        .await
}

/// Puts a checkpoint's files back, and ends its change.
pub async fn restore(agent: &Agent, change: Unfinished) -> Result<()> {
    let units = Vec::new();
    agent.call(Rollback { change, units }).await?;
    agent.call(Release { change }).await
}
