//! kube-proxy and CoreDNS in a running cluster.

use anyhow::{Context, Result};
use kbundle_bundles::{Digest, Purpose};
use serde_json::{Value, json};

use crate::{
    change,
    cluster::{
        self, COREDNS, KUBE_PROXY, SYSTEM_CONFIG_MAPS,
        objects::{List, Pod, version},
    },
    execute::{Run, dns, kubeadm, nodes::SYSTEM_PODS},
    render::overlay::Overlay,
    survey::Surveyed,
    wait::until,
};

const IMAGE: &str = "/spec/template/spec/containers/0/image";
/// On kube-proxy's pod template, so that its pods are replaced when its settings change.
const SETTINGS: &str = "kbundle/settings";

/// kubeadm rewrites a Corefile for a newer CoreDNS. It cannot for an older one, and must not where the inventory has it.
pub fn migrates_corefile(run: &Run) -> bool {
    let running = run
        .site
        .cluster
        .and_then(|cluster| version(cluster.dns.as_ref()?.pointer(IMAGE)?.as_str()?));
    let bundled = change::bundled_tag(run.site.lock, Purpose::Coredns).and_then(version);
    run.site.inventory.cluster.corefile.is_none()
        && running
            .zip(bundled)
            .is_some_and(|(running, bundled)| running < bundled)
}

pub async fn upgrade(run: &Run<'_>, host: &Surveyed<'_>) -> Result<()> {
    let site = run.site;
    // Before 1.32 there is no such phase, and the control planes' upgrade has done it.
    let phase = async |name| match site.lock.kubernetes.minor {
        ..32 => Ok(()),
        _ => kubeadm::run_laid(
            run,
            host,
            &["upgrade", "node", "phase", "addon", name],
            String::new().into(),
        )
        .await
        .map(drop),
    };
    if run.api.find::<Value>(KUBE_PROXY).await?.is_some() {
        retag(run, KUBE_PROXY, Purpose::KubeProxy).await?;
        replace_kube_proxy_pods(run).await?;
    }
    if let Some(before) = run.api.find::<Value>(COREDNS).await? {
        if migrates_corefile(run) {
            phase("coredns").await?;
            // kubeadm puts its own Deployment in place of the cluster's.
            let affinity = &before["spec"]["template"]["spec"]["affinity"];
            run.api
                .patch(
                    COREDNS,
                    &json!({"spec": {"template": {"spec": {"affinity": affinity}}}}),
                )
                .await?;
        }
        retag(run, COREDNS, Purpose::Coredns).await?;
        if site.cluster.is_some_and(|cluster| cluster.dns_is_ready()) {
            dns::await_ready(run).await?;
        }
    }
    run.amend_record(|record| record.addons = change::addons(site.lock))
        .await
}

/// Gives a workload the bundle's tag of its image, and keeps all else that people have set in it.
async fn retag(run: &Run<'_>, path: &str, purpose: Purpose) -> Result<()> {
    let Some(tag) = change::bundled_tag(run.site.lock, purpose) else {
        return Ok(());
    };
    until(async || {
        let mut workload: Value = run.api.get(path).await?;
        let image = workload.pointer_mut(IMAGE).with_context(|| format!("{path} has no image"))?;
        let named = image.as_str().and_then(|image| image.split('@').next()).unwrap_or_default();
        let repository = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(named, |(repository, _)| repository);
        *image = format!("{repository}:{tag}").into();
        let patch = json!({
            "metadata": {"resourceVersion": workload["metadata"]["resourceVersion"]},
            "spec": {"template": {"spec": {"containers": workload["spec"]["template"]["spec"]["containers"]}}},
        });
        Ok(run.api.patch(path, &patch).await?.then_some(()).ok_or_else(|| format!("something else keeps changing {path}")))
    })
    .await
}

/// The record comes before the wait: the ConfigMap has the new settings by then, and undoing them must show as a change.
pub async fn configure_kube_proxy(run: &Run<'_>) -> Result<()> {
    let Some(config) = run
        .site
        .cluster
        .and_then(|cluster| change::kube_proxy_config(run.site, cluster))
    else {
        return Ok(());
    };
    let text = yaml_serde::to_string(&config)?;
    run.api
        .patch(
            &format!("{SYSTEM_CONFIG_MAPS}/kube-proxy"),
            &json!({"data": {"config.conf": text}}),
        )
        .await?;
    let template = json!({"metadata": {"annotations": {SETTINGS: Digest::of(&text)}}});
    run.api
        .patch(KUBE_PROXY, &json!({"spec": {"template": template}}))
        .await?;
    run.amend_record(|record| record.applied.kube_proxy = Overlay::wanted(run.site).kube_proxy)
        .await?;
    replace_kube_proxy_pods(run).await
}

/// The DaemonSet's own rollout would wait for ever on a dead node, so there the others' pods are deleted in turn.
async fn replace_kube_proxy_pods(run: &Run<'_>) -> Result<()> {
    let set: Value = run.api.get(KUBE_PROXY).await?;
    let generation = &set["metadata"]["annotations"]["deprecated.daemonset.template.generation"];
    let (ready, dead): (Vec<_>, Vec<_>) = cluster::nodes(run.api)
        .await?
        .into_iter()
        .partition(|node| node.is_ready());
    let stalls = !dead.is_empty() || set["spec"]["updateStrategy"]["type"] == "OnDelete";
    let selector = format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-proxy");
    let place = |pod: &Value| {
        pod["spec"]["nodeName"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    let mut awaited: Vec<_> = run
        .api
        .get::<List<Value>>(&selector)
        .await?
        .items
        .iter()
        .map(place)
        .collect();
    awaited.retain(|name| ready.iter().any(|node| node.metadata.name == *name));

    while let Some(next) = awaited.first() {
        // Each node that gets there gives the rest their time anew.
        let arrived = until(async || {
            let (mut arrived, mut trouble) =
                (Vec::new(), format!("kube-proxy has no new pod on {next}"));
            for pod in run.api.get::<List<Value>>(&selector).await?.items {
                let (node, pod) = (place(&pod), serde_json::from_value::<Pod>(pod)?);
                let is_new = pod
                    .metadata
                    .labels
                    .get("pod-template-generation")
                    .is_some_and(|own| generation == own.as_str());
                match (is_new, pod.is_ready()) {
                    _ if !awaited.contains(&node) => {}
                    (true, true) => arrived.push(node),
                    (true, false) => trouble = pod.trouble(),
                    (false, _)
                        if stalls && node == *next && pod.metadata.deletion_timestamp.is_none() =>
                    {
                        run.api
                            .delete(&format!("{SYSTEM_PODS}/{}", pod.metadata.name))
                            .await?;
                    }
                    (false, _) => {}
                }
            }
            Ok(if arrived.is_empty() {
                Err(trouble)
            } else {
                Ok(arrived)
            })
        });
        let arrived = arrived.await?;
        awaited.retain(|node| !arrived.contains(node));
    }
    Ok(())
}
