//! CoreDNS.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Run, nodes::SYSTEM_PODS};
use crate::{
    cluster::{
        COREDNS, SYSTEM_CONFIG_MAPS, corefile,
        objects::{ConfigMap, List, Pod, has_ready_replica, has_rolled_out},
    },
    wait::until,
};

/// Sets the inventory's Corefile. In a new cluster it also mends two of kubeadm's defaults.
pub async fn configure(run: &Run<'_>, is_new: bool) -> Result<()> {
    let (site, path) = (run.site, format!("{SYSTEM_CONFIG_MAPS}/coredns"));
    let Some(current) = run.api.find::<ConfigMap>(&path).await? else {
        return Ok(());
    };
    let has_no_upstream = is_new && site.settings.record.name_servers.is_empty();
    let standalone = current
        .data
        .get("Corefile")
        .filter(|_| has_no_upstream)
        .map(|text| corefile::without_forwarding(text));
    let corefile = site.inventory.cluster.corefile.clone().or(standalone);

    let mut template = json!({});
    if let Some(corefile) = &corefile {
        run.api
            .patch(&path, &json!({"data": {"Corefile": corefile}}))
            .await?;
        // A Corefile need not have the `reload` plugin, so the pods are replaced.
        template["metadata"] =
            json!({"annotations": {corefile::IN_USE: corefile::digest(corefile)}});
    }
    if is_new {
        template["spec"] = placement(run);
    }
    run.api
        .patch(COREDNS, &json!({"spec": {"template": template}}))
        .await
        .map(drop)
}

/// Otherwise both replicas land on the first node to turn ready, and DNS dies with it.
fn placement(run: &Run) -> Value {
    // Only replicas of one revision keep apart, so that a rollout works on a single node.
    let apart = json!({"labelSelector": {"matchLabels": {"k8s-app": "kube-dns"}}, "topologyKey": "kubernetes.io/hostname", "matchLabelKeys": ["pod-template-hash"]});
    match run.site.inventory.hosts.len() {
        1 => json!({}),
        _ => {
            json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}})
        }
    }
}

pub async fn await_ready(run: &Run<'_>) -> Result<()> {
    until(async || {
        let Some(deployment) = run.api.find::<Value>(COREDNS).await? else {
            return Ok(Ok(()));
        };
        let pods = run
            .api
            .get::<List<Pod>>(&format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-dns"))
            .await?
            .items;
        // A replica that has no node to itself yet is not waited for.
        Ok(match pods.iter().find(|pod| pod.is_starting()) {
            Some(pod) => Err(pod.trouble()),
            None if has_rolled_out(&deployment) && has_ready_replica(&deployment) => Ok(()),
            None => Err(pods
                .iter()
                .find(|pod| !pod.is_ready())
                .map_or("CoreDNS has no ready pod".to_owned(), Pod::trouble)),
        })
    })
    .await
}
