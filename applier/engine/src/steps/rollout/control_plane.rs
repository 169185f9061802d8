//! Upgrades a control plane's static pods with kubeadm, once the others can carry the cluster.

use std::path::PathBuf;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1;
use kbundle_planner::{
    diff::{NodeDiff, change::Change},
    kube::{ApiEndpoint, etcd::Remainder},
    model::{HostId, Node, membership},
    render::{
        cis,
        kubeadm::{patches, skips_system_verification},
        overlay::Aspect,
    },
};
use kbundle_protocol::{
    Checkpoint, Difference, NoteSettings, PartKind, Release, Restrict, Unfinished, paths,
};
use serde::de::IgnoredAny;

use super::{addons, checkpoint, static_pods, undo::roll_back_after};
use crate::{
    kube::{api::Api, path, quorum},
    steps::{context::ApplyContext, kubeadm},
    wait::until_within,
};

pub async fn upgrade(run: &ApplyContext<'_>, diff: &NodeDiff<'_>, first: bool) -> Result<()> {
    let (node, agent, target) = (
        diff.node,
        run.agent(diff.node),
        &run.desired.lock.kubernetes,
    );
    await_others(run, node, true).await?;
    let change = Change::of(run.desired, diff);
    if node.is_midway(Unfinished::Settings) && !node.is_midway(Unfinished::ControlPlane) {
        abandon_settings(run, node).await?;
    }
    // kubeadm also rewrites the kubelet's files, which go back with the programs.
    if change.programs {
        checkpoint::take(run, diff).await?;
    }
    agent
        .call(Checkpoint {
            change: Unfinished::ControlPlane,
            paths: rewritten_paths(),
        })
        .await?;

    if let Some(aspects) = &change.settings {
        forget_settings(run, node, aspects).await?;
    }

    let version = format!("v{target}");
    let mut arguments = if first {
        vec!["upgrade", "apply", &version, "--yes"]
    } else {
        vec!["upgrade", "node"]
    };
    let options = options(run, node, first);
    arguments.extend(options.iter().map(String::as_str));
    let forward = async {
        kubeadm::run_staged(run, diff, &arguments, String::new().into()).await?;
        restrict(run, node).await?;
        run.api.await_own(own_endpoint(node)?).await
    };
    let upgrade = async {
        match change.settings {
            Some(_) => with_mounted_files(run, diff, forward).await,
            None => forward.await,
        }
    };
    // Its kubelet follows its own API server, so no other is too old for it.
    let peer = others(run, node).first().copied();
    static_pods::with_peer_api_server(run, node, peer, upgrade).await?;
    agent
        .call(Release {
            change: Unfinished::ControlPlane,
        })
        .await
}

/// The manifests, and the certificates that `kubeadm upgrade` renews.
fn rewritten_paths() -> Vec<PathBuf> {
    let is_renewed = |path: &String| !path.contains("ca.") && !path.contains("/sa.");
    let renewed = paths::pki_files()
        .filter(is_renewed)
        .chain(paths::kubeconfigs());
    let manifests = paths::COMPONENTS.map(paths::manifest);
    renewed.map(PathBuf::from).chain(manifests).collect()
}

/// Drops the checkpoint of a change of settings that was cut off, whose manifests are of the version that is being left.
async fn abandon_settings(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let (agent, change) = (run.agent(node), Unfinished::Settings);
    // This puts back any file that is missing.
    agent
        .call(Checkpoint {
            change,
            paths: Vec::new(),
        })
        .await?;
    agent.call(Release { change }).await
}

/// Gives a control plane its new mounted files for `upgrade`, and the former ones if that fails.
async fn with_mounted_files(
    run: &ApplyContext<'_>,
    diff: &NodeDiff<'_>,
    upgrade: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (agent, change) = (run.agent(diff.node), Unfinished::Settings);
    let drifted = diff.drifted(PartKind::MountedFiles);
    if drifted.is_none() && !diff.node.is_midway(change) {
        return upgrade.await;
    }
    // A file that is new stays, as a manifest that kubeadm has finished may mount it.
    let changed = |difference: &Difference| match difference {
        Difference::Change(path) | Difference::Remove(path) => Some(path.clone()),
        _ => None,
    };
    let differences = drifted
        .into_iter()
        .flat_map(|(_, drift)| &drift.differences);
    let paths = differences.filter_map(changed).collect();
    agent.call(Checkpoint { change, paths }).await?;
    let forward = async {
        run.configure(diff, PartKind::MountedFiles).await?;
        upgrade.await
    };
    let Err(error) = forward.await else {
        return agent.call(Release { change }).await;
    };
    let undo = checkpoint::restore(agent, change);
    Err(roll_back_after(error, "it has its former mounted files again", undo).await)
}

/// Notes that it is unknown which settings these run with, so that the next run sets them whatever the inventory says then.
pub async fn forget_settings(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    aspects: &[Aspect],
) -> Result<()> {
    let mut settings = node.facts().receipt.settings.clone();
    settings.retain(|name, _| !aspects.iter().any(|aspect| aspect.name() == name));
    run.agent(node).call(NoteSettings { settings }).await
}

/// The flags of `kubeadm upgrade`, on any node.
pub fn options(run: &ApplyContext, node: &Node, first: bool) -> Vec<String> {
    let ignored = [
        // It needs a node that takes pods within 15 seconds, and kbundle has gates of its own.
        ("CreateJob", true),
        ("SystemVerification", skips_system_verification(node)),
        (
            "CoreDNSUnsupportedPlugins,CoreDNSMigration",
            first && !addons::migrates_corefile(run),
        ),
    ];
    let ignored: Vec<_> = ignored
        .into_iter()
        .filter_map(|(check, is_ignored)| is_ignored.then_some(check))
        .collect();
    let mut options = vec![format!("--ignore-preflight-errors={}", ignored.join(","))];
    // The add-ons wait until every node has their images.
    options.extend(
        run.desired
            .minor()
            .has_addon_phase()
            .then(|| "--skip-phases=addon".to_owned()),
    );
    options.extend(patches(run.desired, node).map(|directory| format!("--patches={directory}")));
    options
}

/// Under the CIS profile, tightens the modes of kubeadm's files.
pub async fn restrict(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    if !cis::is_on(run.desired) {
        return Ok(());
    }
    let etcd = node
        .is_control_plane()
        .then(|| run.desired.settings.etcd_directory.clone());
    run.agent(node).call(Restrict { etcd }).await
}

pub fn own_endpoint(node: &Node) -> Result<ApiEndpoint> {
    let address = node
        .facts()
        .kubernetes
        .api_server
        .context("it has no API server's manifest")?;
    Ok(ApiEndpoint {
        host: node.id(),
        address,
    })
}

/// The other API servers that served when the run began.
pub fn others(run: &ApplyContext<'_>, node: &Node<'_>) -> Vec<ApiEndpoint> {
    let serving = |host: HostId| {
        let facts = &run.fleet.hosts[host].facts;
        let address = facts
            .kubernetes
            .api_server
            .filter(|address| facts.listening_ports.contains(&address.port()))?;
        (host != node.id()).then_some(ApiEndpoint { host, address })
    };
    membership::endpoints(&run.fleet.hosts)
        .into_iter()
        .filter_map(serving)
        .collect()
}

/// The health gate: every other API server that served when the run began is ready, and etcd can spare this member.
pub async fn await_others(run: &ApplyContext<'_>, node: &Node<'_>, stops_etcd: bool) -> Result<()> {
    let others = others(run, node);
    let has_etcd = run
        .desired
        .cluster
        .is_some_and(|cluster| cluster.etcd.is_some());
    let gate = until_within(run.desired.inventory.upgrade.return_timeout, async || {
        for &endpoint in &others {
            if let Err(error) = Api::check_ready(run.fleet, endpoint).await {
                return Ok(Err(format!("{error:#}")));
            }
        }
        if !stops_etcd || !has_etcd {
            return Ok(Ok(()));
        }
        let voters = quorum::voters(run.api).await?;
        let rest = Remainder::of(&voters, |member| member.is_at(node.ip()));
        let down = rest.down();
        // One or two members cannot spare any, and their clusters pause.
        let can_spare = down.is_empty() || rest.survives_a_stop();
        Ok(can_spare.then_some(()).ok_or_else(|| {
            format!(
                "etcd would lose its quorum, as it is not healthy on {}",
                down.join(", ")
            )
        }))
    });
    gate.await
        .context("the other control planes cannot carry the cluster, so this one was left as it is")
}

/// An API server without the right key is ready all the same.
pub async fn check_reads_secrets(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let own = Api::through(run.fleet, [own_endpoint(node)?]);
    let secrets = own
        .get::<IgnoredAny>(&path::all::<v1::Secret>().limit(20))
        .await;
    secrets
        .map(drop)
        .context("its API server cannot read the cluster's Secrets")
}
