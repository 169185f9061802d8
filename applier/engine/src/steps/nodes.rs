//! What a node needs once it has joined.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::{
    kube::objects::{self, KubeNode, PodState, controller},
    model::{KUBELET_PORT, Node},
    render::{
        guards,
        labels_and_taints::{self, Update},
        pod_network,
    },
};
use kbundle_protocol::{Configure, TryConnect};
use semver::Version;

use super::{context::ApplyContext, logs::with_logs};
use crate::{
    kube::{
        self,
        path::{self, ApiPath},
        watch,
    },
    wait::TIME_LIMIT,
};

async fn until_node<T>(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    also_watched: Option<ApiPath>,
    attempt: impl AsyncFn(KubeNode) -> Result<Result<T, String>>,
) -> Result<T> {
    let watched = Vec::from_iter(also_watched.into_iter().chain([kube::node(&node.name)]));
    let result = watch::until(run.api, &watched, TIME_LIMIT, async || {
        run.agent(node).check_connected()?;
        match run.api.find(&kube::node(&node.name)).await? {
            Some(object) => attempt(object).await,
            None => Ok(Err("the node has not registered".to_owned())),
        }
    });
    with_logs(run.agent(node), result.await).await
}

pub async fn mark(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    until_node(run, node, None, async |object| {
        let Some(Update { patch, .. }) = labels_and_taints::update(run.desired, node, &object)
        else {
            return Ok(Ok(()));
        };
        let applied = run.api.patch(&kube::node(&node.name), &patch).await?;
        Ok(if applied {
            Ok(())
        } else {
            Err("something else keeps changing the Node".to_owned())
        })
    })
    .await
}

pub async fn pod_network(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let part = until_node(run, node, None, async |object| {
        let part = pod_network::bridge(node, &object).filter(|_| !object.internal_ips.is_empty());
        Ok(part.ok_or_else(|| {
            "the node has no pod range yet; if that lasts, pod-cidr is used up".to_owned()
        }))
    });
    let part = part.await?;
    run.api
        .patch(&kube::node(&node.name), &pod_network::address_note(node))
        .await?;
    run.agent(node).call(Configure { part }).await
}

pub async fn pod_routes(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let read = async || anyhow::Ok(objects::peers(&kube::nodes(run.api).await?));
    let peers = run.joined.get_or_try_init(read).await?;
    run.agent(node)
        .call(Configure {
            part: pod_network::routes(run.desired, node, peers),
        })
        .await
}

/// Deletes the node's DaemonSet pods that use the host's network.
/// Such a pod keeps the copy of `/etc/hosts` that it started with. kube-proxy would stay tied to the peer that the node joined
/// through.
pub async fn replace_host_network_daemons(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let pods = kube::pods_on(run.api, node.name.as_str()).await?;
    for pod in pods.iter().filter(|pod| pod["spec"]["hostNetwork"] == true) {
        if controller(pod).is_some_and(|it| it["kind"] == "DaemonSet") {
            run.api
                .delete(&path::of::<Pod>(&pod["metadata"]).with("gracePeriodSeconds=1"))
                .await?;
        }
    }
    Ok(())
}

/// Waits until the node is ready, with its address and its kube-proxy.
/// A node without an address, or without kube-proxy, calls itself ready all the same.
pub async fn await_ready(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let proxies = path::system::<Pod>()
        .labels("k8s-app=kube-proxy")
        .on_node(Some(node.name.as_str()));
    until_node(run, node, Some(proxies.clone()), async |object| {
        if !object.is_ready() {
            return Ok(Err(format!(
                "the node is not ready: {}",
                object.readiness()
            )));
        } else if !object.internal_ips.contains(&node.ip()) {
            return Ok(Err(format!(
                "the node does not report its address {}",
                node.ip()
            )));
        }
        // The checks could not try a port that its firewall still closed.
        if guards::opens_firewall(node) {
            let targets = vec![SocketAddr::new(node.ip(), KUBELET_PORT).to_string()];
            if let Some((target, why)) = run
                .api
                .agent()?
                .call(TryConnect { targets })
                .await?
                .pop_first()
            {
                return Ok(Err(format!(
                    "the control plane cannot connect to its kubelet at {target}: {why}"
                )));
            }
        }
        if !run.desired.has_kube_proxy() {
            return Ok(Ok(()));
        }
        Ok(match run.api.list::<PodState>(&proxies).await?.first() {
            Some(proxy) if proxy.is_ready() => Ok(()),
            Some(proxy) => Err(proxy.trouble()),
            None => Err("kube-proxy has no pod there".to_owned()),
        })
    })
    .await
}

pub async fn await_restart(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    await_return(run, node, None)
        .await
        .context("no other node was restarted after this one")
}

/// Waits for a restarted kubelet to report in, at this version if one is given.
pub async fn await_return(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    version: Option<&Version>,
) -> Result<()> {
    let was_ready = node.object.is_some_and(KubeNode::is_ready);
    let check = |object: Option<&KubeNode>| {
        run.agent(node).check_connected()?;
        Ok(match object {
            Some(it)
                if version
                    .is_some_and(|version| it.kubelet_version().as_ref() != Some(version)) =>
            {
                Err(format!("the node still reports kubelet {}", it.kubelet))
            }
            Some(it) if was_ready && !it.is_ready() => {
                Err(format!("the node is not ready: {}", it.readiness()))
            }
            _ => Ok(()),
        })
    };
    let limit = run.desired.inventory.upgrade.return_timeout;
    with_logs(
        run.agent(node),
        kube::await_kubelet(run.api, node.name.as_str(), limit, check).await,
    )
    .await
}
