//! kube-proxy and CoreDNS in a running cluster.

use anyhow::{Context, Result};
use kbundle_bundles::Purpose;
use kbundle_planner::{
    diff::{NodeDiff, change},
    kube::objects::{text, version},
    plan::apply::CoreAddon,
    render::kubeadm::{core_addons, patches},
};
use serde_json::{Value, json};

use super::{
    kube_proxy,
    workload::{IMAGE, set_image},
};
use crate::{
    kube,
    steps::{context::ApplyContext, dns, kubeadm},
};

/// Whether kubeadm is to migrate the Corefile.
/// kubeadm rewrites a Corefile for a newer CoreDNS. It cannot for an older one, and must not where the inventory has it.
pub fn migrates_corefile(run: &ApplyContext) -> bool {
    let running = run
        .desired
        .cluster
        .and_then(|cluster| version(cluster.dns.as_ref()?.pointer(IMAGE)?.as_str()?));
    let bundled = change::bundled_tag(run.desired.lock, Purpose::Coredns).and_then(version);
    run.desired.inventory.cluster.corefile.is_none()
        && running
            .zip(bundled)
            .is_some_and(|(running, bundled)| running < bundled)
}

pub async fn upgrade(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let desired = run.desired;
    // Whichever bundle comes after a cut must not take them for its own.
    run.amend_record(|record| record.addons.clear()).await?;
    if run
        .api
        .find::<Value>(&kube::kube_proxy_set())
        .await?
        .is_some()
    {
        kube_proxy::change(run, |setup| {
            setup.image = retagged(run, &setup.image, Purpose::KubeProxy)
        })
        .await?;
    }
    if let Some(before) = run.api.find::<Value>(&kube::coredns()).await? {
        let forward = async {
            if migrates_corefile(run) {
                upgrade_coredns(run, diff).await?;
                // kubeadm puts its own Deployment in place of the cluster's.
                let affinity = &before["spec"]["template"]["spec"]["affinity"];
                run.api
                    .patch(
                        &kube::coredns(),
                        &json!({"spec": {"template": {"spec": {"affinity": affinity}}}}),
                    )
                    .await?;
            }
            let image = before
                .pointer(IMAGE)
                .map(text)
                .context("CoreDNS has no image")?;
            set_image(
                run,
                &kube::coredns(),
                &retagged(run, image, Purpose::Coredns),
            )
            .await
        };
        dns::change(run, forward).await?;
    }
    run.amend_record(|record| record.addons = change::addons(desired.lock))
        .await
}

/// Before 1.32 there is no such phase, and the control planes' upgrade has done it.
async fn upgrade_coredns(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    if run.desired.minor().has_addon_phase() {
        let flag =
            patches(run.desired, diff.node).map(|directory| format!("--patches={directory}"));
        let arguments = Vec::from_iter(
            ["upgrade", "node", "phase", "addon", "coredns"]
                .into_iter()
                .chain(flag.as_deref()),
        );
        kubeadm::run_staged(run, diff, &arguments, String::new().into()).await?;
    }
    Ok(())
}

/// With the bundle's tag, in the repository that the cluster uses.
fn retagged(run: &ApplyContext, image: &str, purpose: Purpose) -> String {
    let named = image.split('@').next().unwrap_or_default();
    let repository = named
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .map_or(named, |(repository, _)| repository);
    change::bundled_tag(run.desired.lock, purpose)
        .map_or(image.to_owned(), |tag| format!("{repository}:{tag}"))
}

/// Makes CoreDNS or kube-proxy again after its workload was deleted. kubeadm alone would put its defaults in place of the
/// configuration.
pub async fn restore(run: &ApplyContext<'_>, diff: &NodeDiff<'_>, addon: CoreAddon) -> Result<()> {
    let cluster = run.desired.cluster.context("there is no cluster")?;
    let config = core_addons(run.desired, diff.node, cluster);
    let name = match addon {
        CoreAddon::CoreDns => "coredns",
        CoreAddon::KubeProxy => "kube-proxy",
    };
    kubeadm::run(run, diff.node, &["init", "phase", "addon", name], config).await?;
    match addon {
        CoreAddon::CoreDns => dns::set_up(run).await,
        CoreAddon::KubeProxy => Ok(()),
    }
}
