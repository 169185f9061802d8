//! The probe as a step, and as the judge of a change to a member.

use anyhow::{Result, anyhow};
use kbundle_bundles::Purpose;
use kbundle_protocol::{Import, NoteProven, Unfinished};

use super::{Run, time_for};
use crate::{
    access::Disconnected,
    cluster::drain,
    plan::is_guarded,
    probe::{Failure, Hop, Probe},
    render::artifacts,
    site::Standing,
    survey::Surveyed,
};

fn strict<'a>(run: &Run<'a>, host: &Surveyed<'a>) -> Probe<'a> {
    Probe::new(
        run.site,
        run.fleet,
        run.api,
        host.node,
        run.site.inventory.upgrade.return_timeout,
    )
}

/// After a change that another node's turn waits for.
pub async fn prove<'a>(run: &Run<'a>, host: &Surveyed<'a>) -> Result<()> {
    perform(run, host, strict(run, host)).await
}

/// The same, where the node can be expected to pass.
pub async fn judge<'a>(run: &Run<'a>, host: &Surveyed<'a>, change: Unfinished) -> Result<()> {
    match is_guarded(run.site, host.node, change) {
        true => prove(run, host).await,
        false => Ok(()),
    }
}

/// At the end of a run. A node that fails as it joins a cluster is cordoned until it passes.
pub async fn conclude<'a>(run: &Run<'a>, host: &Surveyed<'a>) -> Result<()> {
    let (site, node, name) = (run.site, host.node, host.node.name.as_str());
    let is_new = node.standing != Standing::Member;
    let mut others = site.cluster.into_iter().flat_map(|cluster| &cluster.nodes);
    let leaves_out = others.any(|it| {
        it.is_ready()
            && site
                .selected()
                .all(|node| node.name.as_str() != it.metadata.name)
    });
    let mut probe = strict(run, host);
    let is_scaled_down = site
        .cluster
        .and_then(|it| it.dns.as_ref())
        .is_some_and(|dns| dns["spec"]["replicas"] == 0);
    probe.resolves |= site.settings.ours && site.has_dns() && !is_scaled_down;
    probe.may_be_unrouted =
        site.settings.has_default_network() && (is_new || !node.facts.receipt.proven) && leaves_out;
    match perform(run, host, probe).await {
        Err(error)
            if is_new
                && site.cluster.is_some()
                && error
                    .downcast_ref()
                    .is_some_and(|it: &Failure| it.hop != Hop::Name) =>
        {
            drain::cordon(run.api, name).await?;
            Err(error.context("it has joined, and is cordoned until it passes"))
        }
        Ok(()) if node.object.is_some_and(|it| it.spec.unschedulable) && !is_new => {
            drain::uncordon(run.api, name).await
        }
        result => result,
    }
}

async fn perform(run: &Run<'_>, host: &Surveyed<'_>, probe: Probe<'_>) -> Result<()> {
    let node = host.node;
    if node.waives("probe") {
        return Ok(());
    }
    import_pause(run, host).await?;
    run.has_probed.set(true);
    let gap = probe.run().await?.gap;
    let proven = NoteProven {
        proven: gap.is_none(),
        cluster_id: run.site.cluster_id,
    };
    run.unproven
        .borrow_mut()
        .extend(gap.map(|gap| format!("{} is not proven: {gap}", node.name)));
    run.agent(node).call(proven).await
}

/// A member may be probed before the run has imported the bundle's images.
async fn import_pause(run: &Run<'_>, host: &Surveyed<'_>) -> Result<()> {
    let pause = artifacts::image(run.site, host.node, Purpose::Pause).map(|image| image.name());
    let lacking = pause.filter(|name| {
        host.node.standing == Standing::Member && host.findings.missing_images.contains(name)
    });
    let Some((name, mut set)) = lacking.zip(host.artifacts.images.clone()) else {
        return Ok(());
    };
    set.images.retain(|image| image.name() == name);
    run.agent(host.node)
        .send(Import { set }, &[], time_for(host))
        .await
}

/// Takes a failed change back with `undo`, and says whether the node works again. A host that is lost is left to the next run.
pub async fn take_back<'a>(
    run: &Run<'a>,
    host: &Surveyed<'a>,
    error: anyhow::Error,
    outcome: &str,
    undo: impl Future<Output = Result<()>>,
) -> anyhow::Error {
    let undo = async {
        undo.await?;
        let was_sound = run.site.can_run_pods() && host.node.worked();
        match if was_sound {
            prove(run, host).await
        } else {
            Ok(())
        } {
            Err(second) if !second.is::<Disconnected>() => {
                Err(anyhow!("{outcome}, and still {second:#}"))
            }
            result => result,
        }
    };
    super::rollout::undone(error, outcome, undo).await
}
