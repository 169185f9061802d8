//! Makes room in etcd. None of this writes through the API, which a full etcd would refuse.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use kbundle_planner::{
    diff::change::{API_SERVER, ETCD},
    kube::{ETCD_PORT, etcd::Member, objects::version},
    model::{JoinState, Node},
    plan::apply::quota,
    render::{self, overlay::Aspect},
    text::megabytes,
};
use kbundle_protocol::{API_COMPONENTS, Flag, QUOTA_FLAG, ReadVitals, RestartKubelet, ShrinkEtcd};
use serde_json::json;

use super::{context::ApplyContext, kubeadm, rollout::control_plane};
use crate::{
    kube::{etcd, quorum},
    transport::Disconnected,
    wait::{CLEANING_TIME, until, until_within},
};

/// Only the quota changes here. The step for settings follows, with its checks.
pub async fn raise_quota(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let cluster = run.desired.cluster.context("there is no cluster")?;
    let (quota, mut config) = (quota(run.desired, cluster), cluster.config.clone());
    let running = |name: &str| version(&node.facts().kubernetes.components.get(name)?.image);
    let (release, etcd) = running(API_SERVER)
        .zip(running(ETCD))
        .context("its manifests are missing or damaged")?;
    let mut flags = Flag::listed(&config, ETCD);
    flags.retain(|flag| flag.name != QUOTA_FLAG);
    flags.push(Flag {
        name: QUOTA_FLAG.to_owned(),
        value: quota.to_string(),
    });
    config["etcd"]["local"]["extraArgs"] = json!(flags);
    config["etcd"]["local"]["imageTag"] = etcd.to_string().into();

    control_plane::await_others(run, node, true).await?;
    control_plane::forget_settings(run, node, &[Aspect::Etcd]).await?;
    let config = render::kubeadm::reconfigure(run.desired, node, config, &release);
    kubeadm::run(run, node, &["init", "phase", "etcd", "local"], config).await?;
    let metrics = etcd::request(node.ip(), "/metrics", None);
    until_within(run.desired.inventory.upgrade.return_timeout, async || {
        let page = match run.agent(node).call(metrics.clone()).await {
            Err(error) if error.is::<Disconnected>() => return Err(error),
            Err(error) => return Ok(Err(format!("{error:#}"))),
            Ok(reply) => reply.body,
        };
        let value = page
            .expose()
            .lines()
            .find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "));
        let has_it = value.and_then(|it| it.parse().ok()) == Some(quota as f64);
        Ok(has_it
            .then_some(())
            .ok_or("etcd has not started with the new quota".to_owned()))
    })
    .await?;
    run.api.await_own(control_plane::own_endpoint(node)?).await
}

/// Compacts and defragments the members, one at a time. Returns the size of the largest database.
pub async fn shrink(run: &ApplyContext<'_>) -> Result<u64> {
    let mut largest = 0;
    // The member of a host that is to join again will never be healthy.
    let is_at = |member: &Member, node: &Node| {
        node.join_state == JoinState::Member && member.is_at(node.ip())
    };
    for node in run.desired.nodes.iter().filter(|node| {
        node.join_state == JoinState::Member && node.facts().etcd.is_some() && node.config().managed
    }) {
        // The one before may still be catching up.
        until(async || {
            let voters = quorum::voters(run.api).await?;
            let down = voters.iter().find(|it| {
                !it.healthy && run.desired.nodes.iter().any(|node| is_at(&it.member, node))
            });
            Ok(down.map_or(Ok(()), |it| {
                Err(format!("etcd is not healthy on {}", it.member.name))
            }))
        })
        .await?;
        let call = ShrinkEtcd {
            address: SocketAddr::new(node.ip(), ETCD_PORT),
        };
        let bytes = run.agent(node).send(call, &[], CLEANING_TIME).await;
        largest = largest.max(bytes.with_context(|| format!("on {}", node.name))?);
    }
    Ok(largest)
}

pub async fn relieve(run: &ApplyContext<'_>) -> Result<()> {
    let quota = quota(
        run.desired,
        run.desired.cluster.context("there is no cluster")?,
    );
    let is_tight = |bytes| bytes > quota / 100 * 95;
    let mut bytes = shrink(run).await?;
    if is_tight(bytes) {
        // A member may not have finished compacting.
        bytes = shrink(run).await?;
    }
    ensure!(
        !is_tight(bytes),
        "etcd's data alone takes {} of its quota of {}",
        megabytes(bytes),
        megabytes(quota)
    );
    etcd::clear_quota_alarms(run.api).await?;
    // Those that could not renew their leases have been crashing, and the kubelet would wait for minutes before it starts them.
    for node in run.desired.selected().filter(|node| node.serves_api()) {
        if run.agent(node).call(ReadVitals {}).await?.components.len() < API_COMPONENTS.len() {
            run.agent(node)
                .call(RestartKubelet {
                    serving: false,
                    token: None,
                })
                .await?;
        }
    }
    Ok(())
}
