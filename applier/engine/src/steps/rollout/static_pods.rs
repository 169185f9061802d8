//! Waits for a control plane's static pods, and removes what makes the kubelet slow to replace them.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::{
    kube::{
        ApiEndpoint,
        objects::{is_ready, version},
    },
    model::Node,
};
use kbundle_protocol::Detour;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::control_plane;
use crate::{
    kube::{
        self,
        api::Api,
        path::{self, ApiPath},
        watch,
    },
    steps::{context::ApplyContext, nodes},
};

const RETURNING: &str = "pointing the kubelet at its own API server again";
/// How long a kubelet gets to reach another control plane.
const DETOUR_TIME: Duration = Duration::from_secs(30);

/// A static pod as the API shows it.
struct Mirror {
    name: String,
    object: Value,
    /// The kubelet runs, or means to run, the manifest that this stands for.
    is_current: bool,
}

async fn mirrors(api: &Api<'_>, node: &Node<'_>) -> Result<Vec<Mirror>> {
    let hash = |pod: &Value| {
        let hash = &pod["metadata"]["annotations"]["kubernetes.io/config.hash"];
        hash.as_str().map(str::to_owned)
    };
    // A kubelet that has just started may give null for its pods.
    let own: Value = api
        .get(&kube::node(&node.name).subresource("/proxy/pods"))
        .await?;
    let mut mirrors = Vec::new();
    for component in node.facts().kubernetes.components.keys() {
        let name = format!("{component}-{}", node.name);
        let object: Value = api
            .find(&path::system::<Pod>().named(&name))
            .await?
            .unwrap_or_default();
        let mut pods = own["items"].as_array().into_iter().flatten();
        let wanted = pods
            .find(|it| it["metadata"]["name"] == *name)
            .and_then(hash);
        let is_current = wanted.is_some() && wanted == hash(&object);
        mirrors.push(Mirror {
            name,
            object,
            is_current,
        });
    }
    Ok(mirrors)
}

/// Waits until the static pods are ready under a new kubelet.
/// Another kubelet may hash the same manifests otherwise, and then restarts their pods some seconds after it has reported in. By
/// then the next control plane's etcd would be down, and the quorum with it.
pub async fn await_ready(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    match node.is_control_plane() {
        true => await_all(run, node, is_ready).await,
        false => Ok(()),
    }
}

async fn await_all(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    is_done: fn(&Value) -> bool,
) -> Result<()> {
    let watched = [path::system::<Pod>().on_node(Some(node.name.as_str()))];
    let limit = run.desired.inventory.upgrade.return_timeout;
    watch::until(run.api, &watched, limit, async || {
        run.agent(node).check_connected()?;
        // A kubelet that has just started may not answer.
        let mirrors = mirrors(run.api, node)
            .await
            .map_err(|error| format!("{error:#}"));
        Ok(mirrors.and_then(|all| {
            match all.iter().find(|it| !it.is_current || !is_done(&it.object)) {
                Some(late) => Err(format!("{} is not ready under the new kubelet", late.name)),
                None => Ok(()),
            }
        }))
    })
    .await
}

/// Waits for a kubelet that has just been switched to the bundle's, and for its static pods.
pub async fn await_switched(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let target = &run.desired.lock.kubernetes;
    let returned = nodes::await_return(run, node, Some(target));
    if !node.is_control_plane() {
        return returned.await;
    }
    // Only another minor is likely to restart them, and its kubelet must not use an older server.
    let former = node.object.and_then(|it| it.kubelet_version());
    let mut peer = None;
    for other in control_plane::others(run, node)
        .into_iter()
        .filter(|_| former.as_ref().is_some_and(|it| it.minor != target.minor))
    {
        let asked: Result<Value> = Api::through(run.fleet, [other])
            .get(&ApiPath::raw("/version"))
            .await;
        let running = asked
            .ok()
            .and_then(|it| version(it["gitVersion"].as_str()?));
        peer = peer.or(running.filter(|it| it.minor >= target.minor).map(|_| other));
    }
    let replaced = async {
        returned.await?;
        await_all(run, node, |pod| pod["status"]["phase"] == "Running").await?;
        run.api.await_own(control_plane::own_endpoint(node)?).await
    };
    with_peer_api_server(run, node, peer, replaced).await?;
    await_ready(run, node).await
}

/// Runs `change`, in which the node's static pods are replaced.
/// The kubelet tells the API of a static pod before it starts it, and waits a minute for a server whose etcd is that very pod.
/// So it uses that of `peer` meanwhile.
pub async fn with_peer_api_server(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    peer: Option<ApiEndpoint>,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    let others = control_plane::others(run, node);
    run.api.avoid(node.id());
    let changed = async {
        // The kubelet may have no way there, as behind a proxy. It is then only slower.
        if let Some(peer) = peer
            && detour(run, node, Some(peer.address)).await.is_err()
        {
            detour(run, node, None).await.context(RETURNING)?;
        }
        let asked = others
            .first()
            .copied()
            .map_or_else(|| control_plane::own_endpoint(node), Ok)?;
        let api = Api::through(run.fleet, [asked]);
        tokio::select! {
            biased;
            result = change => result,
            never = keep_nudging(&api, node) => match never {},
        }
    };
    if let Err(error) = changed.await {
        // The first failure is the one to report. If this fails too, the host's upkeep service ends the detour.
        run.agent(node).call(Detour { server: None }).await.ok();
        return Err(error);
    }
    detour(run, node, None).await.context(RETURNING)
}

async fn detour(run: &ApplyContext<'_>, node: &Node<'_>, server: Option<SocketAddr>) -> Result<()> {
    let report = async || {
        let object: Value = run.api.get(&kube::node(&node.name)).await?;
        let mut conditions = object["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        anyhow::Ok(
            conditions
                .find(|it| it["type"] == "Ready")
                .cloned()
                .unwrap_or_default(),
        )
    };
    let before = report().await.unwrap_or_default();
    if !run.agent(node).call(Detour { server }).await? {
        return Ok(());
    }
    match server {
        Some(_) => {
            kube::await_kubelet(run.api, node.name.as_str(), DETOUR_TIME, |_| Ok(Ok(()))).await?
        }
        None => nodes::await_return(run, node, None).await?,
    }
    // A kubelet's first report may say that it is not ready, which kubeadm would refuse. Without a report in time, kubeadm decides.
    let watched = [kube::node(&node.name)];
    let has_settled = watch::until(run.api, &watched, Duration::from_secs(15), async || {
        let now = report().await?;
        let is_new = now["lastHeartbeatTime"] != before["lastHeartbeatTime"];
        Ok((is_new && now["status"] == "True")
            .then_some(())
            .ok_or_else(String::new))
    });
    has_settled.await.ok();
    Ok(())
}

/// A static pod cannot start until the one that it replaces has ended, and the kubelet looks again only after 10 to 15 seconds,
/// or when the mirror pod changes. So this annotates the mirror pods that are about to be replaced.
async fn keep_nudging(api: &Api<'_>, node: &Node<'_>) -> Infallible {
    let mut round = 0u64;
    loop {
        sleep(Duration::from_millis(500)).await;
        round += 1;
        // A failure, as while the API restarts, only leaves the kubelet to its own pace.
        for mirror in mirrors(api, node).await.unwrap_or_default() {
            let version = &mirror.object["metadata"]["resourceVersion"];
            if !mirror.is_current && version.is_string() {
                let annotations = json!({"kbundle/nudge": round.to_string()});
                let patch =
                    json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
                api.patch(&path::system::<Pod>().named(&mirror.name), &patch)
                    .await
                    .ok();
            }
        }
    }
}
