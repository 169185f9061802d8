//! Judges new settings for a controller manager or a scheduler, and gives the work back to others if they fail.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use kbundle_manifests::Check;
use kbundle_planner::{diff::NodeDiff, model::Node};
use tokio::time::{Instant, sleep};

use crate::{
    kube::election::{self, Term},
    probe::{self, Failure, Hop, Shown},
    steps::{context::ApplyContext, probe::strict},
};

/// Enough for a lease to run out, and for the new leader to start work.
const ELECTION_TIME: Duration = Duration::from_secs(90);
const REFUSAL_TIME: Duration = Duration::from_secs(30);

/// Proves scheduling with this node's `components` in the lead.
pub async fn verify_change<'a>(
    run: &ApplyContext<'a>,
    diff: &NodeDiff<'a>,
    components: &[&'static str],
) -> Result<()> {
    if components.is_empty() || diff.node.waives(Check::Probe) {
        return Ok(());
    }
    let terms = elect(run, diff.node, components).await?;
    // A webhook or an API server that has just restarted refuses for a moment.
    let start = Instant::now();
    loop {
        match prove(run, diff).await? {
            Shown::Both => break,
            Shown::Controllers(_) if !components.contains(&"kube-scheduler") => break,
            Shown::Controllers(refusal) | Shown::Neither(refusal)
                if start.elapsed() > REFUSAL_TIME =>
            {
                bail!(Failure::new(Hop::Admission, refusal))
            }
            _ => sleep(Duration::from_secs(2)).await,
        }
    }
    try_join_all(
        terms
            .iter()
            .map(|term| term.confirm(run.api, ELECTION_TIME)),
    )
    .await
    .map(drop)
}

/// Proves scheduling after this node has gone back. Unless it `is_trusted`, a control plane that was not changed leads.
pub async fn regain<'a>(
    run: &ApplyContext<'a>,
    diff: &NodeDiff<'a>,
    components: &[&'static str],
    is_trusted: bool,
) -> Result<()> {
    if components.is_empty() || diff.node.waives(Check::Probe) {
        return Ok(());
    }
    // The rollout has not come as far as the last of them.
    let is_other = |it: &&Node| it.is_control_plane() && it.worked() && it.id() != diff.node.id();
    if let Some(other) = run
        .desired
        .nodes
        .iter()
        .rfind(is_other)
        .filter(|_| !is_trusted)
    {
        elect(run, other, components)
            .await
            .with_context(|| format!("giving the lead to {}", other.name))?;
    }
    prove(run, diff).await.map(drop)
}

async fn prove<'a>(run: &ApplyContext<'a>, diff: &NodeDiff<'a>) -> Result<Shown> {
    run.has_probed.set(true);
    let mut probe = strict(run, diff);
    probe.limit = probe.limit.min(ELECTION_TIME);
    probe::prove_scheduling(&probe).await
}

async fn elect(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    components: &[&'static str],
) -> Result<Vec<Term>> {
    if !run.desired.has_standby_control_planes() {
        return Ok(Vec::new());
    }
    let is_twin = |it: &Node| {
        it.is_control_plane() && it.id() != node.id() && it.hostname() == node.hostname()
    };
    ensure!(
        !run.desired.nodes.iter().any(is_twin),
        "another control plane has the hostname {} too, so nothing shows which of them leads; give them `set-hostname = true`",
        node.hostname()
    );
    run.has_probed.set(true);
    let limit = run.desired.inventory.upgrade.return_timeout;
    let terms = join_all(
        components
            .iter()
            .map(|it| election::elect(run.api, node, it, limit)),
    )
    .await;
    terms.into_iter().filter_map(Result::transpose).collect()
}
