//! Gives a worker another lvscare image, and takes it back if its pod does not stay up.
//!
//! No probe would notice: the VIP works without that pod, until a control plane fails.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kbundle_manifests::Check;
use kbundle_planner::{
    diff::NodeDiff,
    kube::{kube_proxy::instability, objects::images},
    render::vip::POD_NAME,
};
use kbundle_protocol::{Configure, Part, PartKind};
use serde_json::Value;

use super::roll_back_after;
use crate::{clock, kube::path, steps::context::ApplyContext, wait::until_within};

pub async fn replace(
    run: &ApplyContext<'_>,
    diff: &NodeDiff<'_>,
    image: &str,
    former: Part,
) -> Result<()> {
    let node = diff.node;
    run.configure(diff, PartKind::Vip).await?;
    if node.waives(Check::Probe) {
        return Ok(());
    }
    let path = path::system::<Pod>().named(format!("{POD_NAME}-{}", node.name));
    let stays_up = until_within(run.desired.inventory.upgrade.return_timeout, async || {
        let pod = run
            .api
            .find::<Value>(&path)
            .await?
            .filter(|pod| images(&pod["spec"]).eq([image]));
        let doubt = instability(pod.as_ref(), clock::now_ahead_by(node.host.clock.0));
        Ok(doubt.map_or(Ok(()), |why| {
            Err(format!("lvscare does not stay up: {why}"))
        }))
    });
    match stays_up.await {
        Ok(()) => Ok(()),
        Err(error) => Err(roll_back_after(
            error,
            "it went back to its former lvscare",
            run.agent(node).call(Configure { part: former }),
        )
        .await),
    }
}
