//! Runs kubeadm on a host, and says why it failed.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kbundle_bundles::Digest;
use kbundle_planner::{diff::NodeDiff, model::Node, render::kubeadm, secrets::redact};
use kbundle_protocol::{Kubeadm, ReadFile, Secret, StagedKubeadm, paths};

use super::{
    context::ApplyContext,
    logs::{last_lines, recent_logs},
};
use crate::{operator::Event, wait};

/// Longer than kubeadm's own waits together.
const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

/// Returns what it printed.
pub async fn run(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    arguments: &[&str],
    config: Secret,
) -> Result<String> {
    run_from(None, run, node, arguments, config).await
}

/// Like [`run`], with the bundle's kubeadm, which may not be the one in use yet.
pub async fn run_staged(
    run: &ApplyContext<'_>,
    diff: &NodeDiff<'_>,
    arguments: &[&str],
    config: Secret,
) -> Result<String> {
    run_from(
        Some(diff.artifacts.generation.id()),
        run,
        diff.node,
        arguments,
        config,
    )
    .await
}

async fn run_from(
    generation: Option<Digest>,
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    arguments: &[&str],
    config: Secret,
) -> Result<String> {
    let agent = run.agent(node);
    let discovery = match arguments.first() {
        Some(&"join") => Some(kubeadm::discovery(run.desired, &cluster_ca(run).await?)),
        _ => None,
    };
    // From level 6 on, kubeadm logs requests, and soon their bodies.
    let verbosity = (run.verbosity >= 2).then_some("--v=5");
    let all = arguments
        .iter()
        .copied()
        .chain(verbosity)
        .map(str::to_owned)
        .collect();
    let call = Kubeadm {
        own: node.config().managed,
        arguments: all,
        config,
        discovery,
    };
    let sent = async {
        match generation {
            Some(generation) => {
                agent
                    .send(StagedKubeadm { generation, call }, &[], TIME_LIMIT)
                    .await
            }
            None => agent.send(call, &[], TIME_LIMIT).await,
        }
    };
    let finished = wait::because(&activity(node, arguments), sent).await?;
    let output = redact(finished.output.expose());
    run.operator.show(Event::Output {
        host: node.name.as_str(),
        text: &output,
    });
    if !finished.success {
        let has_started = output.contains("[kubelet-start] Starting")
            || output.contains("[kubelet-check]")
            || output.contains("[etcd] ")
            || output.contains("[upgrade/staticpods] Moving");
        let logs = if has_started {
            recent_logs(run.agent(node)).await
        } else {
            String::new()
        };
        let complaint = complaint(&output);
        bail!(Failed {
            has_waited: complaint.contains("wait-control-plane"),
            message: format!("kubeadm {} failed:\n{complaint}{logs}", arguments[0])
        });
    }
    Ok(output)
}

/// What kubeadm spends its time on.
fn activity(node: &Node, arguments: &[&str]) -> String {
    let words = arguments
        .iter()
        .copied()
        .take_while(|it| !it.starts_with('-'));
    match &Vec::from_iter(words)[..] {
        ["init"] => "kubeadm is waiting for the control plane to start".to_owned(),
        ["join"] if node.is_control_plane() => {
            "kubeadm is waiting for etcd and the control plane's pods".to_owned()
        }
        ["join"] => "kubeadm is waiting for the kubelet to register".to_owned(),
        ["upgrade", "apply" | "node", ..] => {
            "kubeadm is restarting the components in turn".to_owned()
        }
        words => format!("`kubeadm {}` is still running", words.join(" ")),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failed {
    /// It gave up waiting for the control plane.
    pub has_waited: bool,
    message: String,
}

/// Runs `init` or `join` without some phases, nor those that the inventory skips.
pub async fn phases(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    command: &str,
    skipped: &[&str],
    config: Secret,
) -> Result<()> {
    let tables = node.config().merges.iter().map(|merge| {
        if command == "init" {
            &merge.init
        } else {
            &merge.join
        }
    });
    let theirs = tables
        .filter_map(|table| table.get("skipPhases")?.as_array())
        .flatten()
        .filter_map(toml::Value::as_str);
    let skipped: Vec<_> = skipped.iter().copied().chain(theirs).collect();
    let flag = format!("--skip-phases={}", skipped.join(","));
    let flags = [
        (command, true),
        (&*flag, !skipped.is_empty()),
        ("--skip-token-print", command == "init"),
    ];
    let arguments: Vec<_> = flags
        .into_iter()
        .filter(|&(_, wanted)| wanted)
        .map(|(flag, _)| flag)
        .collect();
    self::run(run, node, &arguments, config).await.map(drop)
}

/// Has kubeadm check the inventory's merges.
/// kubeadm and the kubelet would only warn of a misspelt setting, and go on without it.
pub async fn validate(run: &ApplyContext<'_>, node: &Node<'_>, laid: Option<Digest>) -> Result<()> {
    let cluster = &run.desired.inventory.cluster.merge;
    let own = node
        .config()
        .merges
        .iter()
        .flat_map(|merge| [&merge.init, &merge.join, &merge.kubelet]);
    if own
        .chain([&cluster.cluster, &cluster.kube_proxy])
        .all(toml::Table::is_empty)
    {
        return Ok(());
    }
    let context = "a setting under `merge` in the inventory is not valid";
    let output = run_from(
        laid,
        run,
        node,
        &["config", "validate"],
        kubeadm::for_validation(run.desired, node),
    )
    .await
    .context(context)?;
    match output
        .lines()
        .find_map(|line| line.find("unknown field").map(|at| &line[at..]))
    {
        Some(unknown) => bail!("{context}: {unknown}"),
        None => Ok(()),
    }
}

async fn cluster_ca(run: &ApplyContext<'_>) -> Result<String> {
    if let Some(cluster) = run.desired.cluster {
        return Ok(cluster.ca.clone());
    }
    let ca = run
        .api
        .agent()?
        .call(ReadFile {
            path: paths::CLUSTER_CA.into(),
        })
        .await?;
    Ok(ca
        .context("the first control plane has no CA")?
        .expose()
        .to_owned())
}

/// The lines that say what went wrong, without advice, progress and stack traces.
fn complaint(output: &str) -> String {
    let opens = |line: &&str| line.starts_with("error") || line.trim_start().starts_with("[ERROR");
    let is_trace = |line: &&str| {
        ["k8s.io/", "github.com/", "runtime.", "To see the stack"]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let is_telling =
        |line: &&str| !line.trim().is_empty() && !line.contains("--ignore-preflight-errors");
    let from_error: Vec<_> = output
        .lines()
        .skip_while(|line| !opens(line))
        .take_while(|line| !is_trace(line))
        .filter(is_telling)
        .collect();
    if from_error.is_empty() {
        last_lines(output)
    } else {
        last_lines(&from_error.join("\n"))
    }
}
