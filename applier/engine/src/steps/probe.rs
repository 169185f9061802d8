//! The probe as a step, and as the judge of a change to a member.

use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use kbundle_bundles::Purpose;
use kbundle_manifests::Check;
use kbundle_planner::{
    diff::NodeDiff,
    model::{JoinState, Node},
    plan::apply::{Action, is_guarded, sample_workers},
    render::artifacts,
    text::host_list,
};
use kbundle_protocol::{Import, Membership, NoteProven, PartKind, Record, Unfinished};
use serde_json::json;

use super::{
    context::{ApplyContext, time_for},
    rollout,
};
use crate::{
    kube::{self, drain},
    operator::Event,
    probe::{Failure, Gap, Hop, Probe},
    transport::Disconnected,
};

/// On a Node that joined in a run which left out others that may not learn its routes, until a run includes them all.
const UNROUTED: &str = "kbundle/unrouted";

fn is_unrouted(node: &Node) -> bool {
    node.object
        .is_some_and(|it| it.annotations.contains_key(UNROUTED))
}

async fn note_unrouted(run: &ApplyContext<'_>, node: &str, is_so: bool) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {UNROUTED: is_so.then_some("true")}}});
    run.api.patch(&kube::node(node), &patch).await.map(drop)
}

pub fn strict<'a>(run: &ApplyContext<'a>, diff: &NodeDiff<'a>) -> Probe<'a> {
    let limit = run.desired.inventory.upgrade.return_timeout;
    Probe {
        may_be_unrouted: is_unrouted(diff.node),
        ..Probe::new(run.desired, run.fleet, run.api, diff.node, limit)
    }
}

/// Marks these members as unproven before what may break their pods, so that the next run probes them if this one does not get
/// that far.
pub async fn mark_unproven<'a>(
    run: &ApplyContext<'_>,
    diffs: impl IntoIterator<Item = &'a NodeDiff<'a>>,
) -> Result<()> {
    let members = diffs
        .into_iter()
        .filter(|diff| diff.node.join_state == JoinState::Member);
    let unproven = || NoteProven {
        proven: false,
        cluster_id: None,
    };
    try_join_all(members.map(|diff| run.agent(diff.node).call(unproven())))
        .await
        .map(drop)
}

/// Marks members as unproven before a step whose harm the agent cannot foresee. It notes the other changes itself.
pub async fn mark_unproven_before(
    run: &ApplyContext<'_>,
    diff: &NodeDiff<'_>,
    action: Action<'_>,
) -> Result<()> {
    match action {
        Action::RestoreAddon(_) => mark_unproven(run, run.diffs).await,
        Action::Addon(pending) if pending.addon.pod_network => mark_unproven(run, run.diffs).await,
        Action::Addon(_) => {
            mark_unproven(
                run,
                sample_workers(run.diffs.iter()).into_iter().chain([diff]),
            )
            .await
        }
        Action::Configure(_) if action.may_break_pods() => mark_unproven(run, [diff]).await,
        _ => Ok(()),
    }
}

/// Probes a node after a change that another node's turn waits for.
pub async fn prove<'a>(run: &ApplyContext<'a>, diff: &NodeDiff<'a>) -> Result<()> {
    perform(run, diff, strict(run, diff)).await.map(drop)
}

/// The same, where the node can be expected to pass. A full node may go unproven only with a change that another has passed.
pub async fn verify_change<'a>(
    run: &ApplyContext<'a>,
    diff: &NodeDiff<'a>,
    change: Unfinished,
) -> Result<()> {
    if !is_guarded(run.desired, diff.node, change) {
        return Ok(());
    }
    match perform(run, diff, strict(run, diff)).await? {
        Some(gap @ Gap::Full(_)) if !run.proven_changes.borrow().contains(&change) => {
            return Err(Failure::new(
                Hop::Room,
                format!("{gap}, and no other node has passed with this change"),
            )
            .into());
        }
        Some(_) => {}
        None if diff.node.waives(Check::Probe) => {}
        None => _ = run.proven_changes.borrow_mut().insert(change),
    }
    Ok(())
}

/// Probes a node at the end of a run. One that fails as it joins a cluster is cordoned until it passes.
pub async fn final_probe<'a>(run: &ApplyContext<'a>, diff: &NodeDiff<'a>) -> Result<()> {
    let (desired, node, name) = (run.desired, diff.node, diff.node.name.as_str());
    let is_new = node.join_state != JoinState::Member;
    let mut others = desired
        .cluster
        .into_iter()
        .flat_map(|cluster| &cluster.nodes);
    let leaves_out = others
        .any(|it| it.is_ready() && desired.selected().all(|node| node.name.as_str() != it.name));
    let mut probe = strict(run, diff);
    let is_scaled_down = desired
        .cluster
        .and_then(|it| it.dns.as_ref())
        .is_some_and(|dns| dns["spec"]["replicas"] == 0);
    probe.resolves |= desired.settings.ours && desired.has_dns() && !is_scaled_down;
    let has_new_range = is_new || diff.drifted(PartKind::PodNetwork).is_some();
    let is_unreached = desired.settings.has_default_network()
        && !desired.all_learn_routes()
        && leaves_out
        && (has_new_range || is_unrouted(node));
    if is_unreached != is_unrouted(node) {
        note_unrouted(run, name, is_unreached).await?;
    }
    probe.may_be_unrouted = is_unreached;
    probe.schedules = node.is_control_plane() && !is_new;
    let outcome = perform(run, diff, probe).await;
    if is_unreached && matches!(outcome, Ok(None)) {
        note_unrouted(run, name, false).await?;
    }
    match outcome {
        Err(error)
            if is_new
                && desired.cluster.is_some()
                && error
                    .downcast_ref()
                    .is_some_and(|it: &Failure| it.hop != Hop::Name) =>
        {
            drain::cordon(run.api, name).await?;
            Err(error.context("it has joined, and is cordoned until it passes"))
        }
        Ok(Some(Gap::Unrouted(_))) => drain::cordon(run.api, name).await,
        Ok(None) if node.object.is_some_and(|it| it.unschedulable) && !is_new => {
            drain::uncordon(run.api, name).await
        }
        result => result.map(drop),
    }
}

pub async fn await_workers<'a>(run: &ApplyContext<'a>, diff: &NodeDiff<'a>) -> Result<()> {
    let refused = crate::probe::await_workers(&strict(run, diff)).await?;
    if !refused.is_empty() {
        run.operator.show(Event::Note(&format!(
            "Admission refused the test pod for {}. A new pod may wait up to two minutes there",
            host_list(&refused)
        )));
    }
    Ok(())
}

async fn perform(
    run: &ApplyContext<'_>,
    diff: &NodeDiff<'_>,
    probe: Probe<'_>,
) -> Result<Option<Gap>> {
    let node = diff.node;
    if node.waives(Check::Probe) {
        return Ok(None);
    }
    mark_unproven(run, [diff]).await?;
    import_pause(run, diff).await?;
    run.has_probed.set(true);
    let gap = probe.run().await?;
    if let Some(rebuilt) = node.rebuilt_membership() {
        let membership = Membership {
            cluster: run.desired.settings.name.clone(),
            ..rebuilt
        };
        run.agent(node).call(Record { membership }).await?;
    }
    let proven = NoteProven {
        proven: gap.is_none(),
        cluster_id: run.desired.cluster_id,
    };
    run.agent(node).call(proven).await?;
    let mut unproven = run.unproven.borrow_mut();
    match &gap {
        Some(gap) => unproven.insert(node.id(), gap.on(node)),
        None => unproven.remove(&node.id()),
    };
    Ok(gap)
}

/// A member may be probed before the run has imported the bundle's images.
async fn import_pause(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let pause = artifacts::image(run.desired, diff.node, Purpose::Pause).map(|image| image.name());
    let lacking = pause.filter(|name| {
        diff.node.join_state == JoinState::Member && diff.findings.missing_images.contains(name)
    });
    let Some((name, mut set)) = lacking.zip(diff.artifacts.images.clone()) else {
        return Ok(());
    };
    set.images.retain(|image| image.name() == name);
    run.agent(diff.node)
        .send(Import { set }, &[], time_for(diff))
        .await
}

/// Takes a failed change back with `undo`, and says whether the node works again. A host that is lost is left to the next run.
pub async fn roll_back_and_probe<'a>(
    run: &ApplyContext<'a>,
    diff: &NodeDiff<'a>,
    error: anyhow::Error,
    outcome: &str,
    undo: impl Future<Output = Result<()>>,
) -> anyhow::Error {
    let undo = async {
        undo.await?;
        let was_sound = run.desired.can_run_pods() && diff.node.worked();
        match if was_sound {
            prove(run, diff).await
        } else {
            Ok(())
        } {
            Err(second) if !second.is::<Disconnected>() => {
                Err(anyhow!("{outcome}, and still {second:#}"))
            }
            result => result,
        }
    };
    rollout::roll_back_after(error, outcome, undo).await
}
