//! Judges the cluster once a run's steps have ended.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use kbundle_bundles::{Addon, Digest};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::{
        self,
        health::{Scope, of_node},
    },
    diff::bundle::rollback_target,
    kube::ClusterState,
    model::{DesiredState, Node},
    plan::renew,
};
use kbundle_protocol::{ReadRuns, RunResult};
use tokio::time::{Instant, sleep};

use crate::{
    bundle_source::BundleSource,
    kube,
    observe::{floating_ip, health},
    operator::Event,
    session::Session,
};

/// What is wrong with the nodes of the run and with the cluster, although every step has succeeded.
pub async fn health_problems(
    session: &Session<'_>,
    desired: &DesiredState<'_>,
    addons: Vec<&Addon>,
    has_changed: bool,
) -> Vec<Problem> {
    let look = async |cluster: &ClusterState| {
        let in_run = BTreeSet::from_iter(desired.selected().map(|node| node.name.as_str()));
        let nodes = Vec::from_iter(cluster.nodes.iter().filter(|it| in_run.contains(&*it.name)));
        let mut found = Vec::from_iter(
            nodes
                .iter()
                .filter(|_| desired.can_run_pods())
                .flat_map(|it| of_node(it)),
        );
        // A run that has changed something has finished those that it could reach.
        let unrenewed = desired
            .selected()
            .filter(|node| !has_changed || !node.host.kubelet_runs());
        found.extend(
            unrenewed.filter_map(|node| Some(renew::unfinished(node.host)?.on(&node.name))),
        );
        if let Some(ip) = desired
            .inventory
            .cluster
            .floating_ip
            .filter(|_| desired.selected().any(Node::is_control_plane))
        {
            let served =
                floating_ip::await_api(session.fleet, &session.api, ip, Duration::ZERO).await;
            found.extend(
                served
                    .err()
                    .map(|error| Problem::new(Check::FloatingIp, error, floating_ip::SEE)),
            );
        }
        let scope = Scope {
            nodes,
            addons: addons.clone(),
            all_pods: false,
        };
        found.extend(health::find(desired, &session.api, cluster, &scope).await?);
        found.retain(|problem| {
            !checks::is_waived_by(desired, Check::Health, problem)
                && !checks::is_waived(desired, problem)
        });
        anyhow::Ok(found)
    };
    // A component that lost its API server takes a while to start again.
    let (start, patience) = (
        Instant::now(),
        Duration::from_secs(if has_changed { 90 } else { 10 }),
    );
    let settle = async {
        let mut known = desired.cluster.filter(|_| !has_changed);
        loop {
            let found = match known.take() {
                Some(cluster) => look(cluster).await?,
                None => look(&kube::state(&session.api, "").await?).await?,
            };
            if found
                .iter()
                .all(|it| it.is(Check::Images) || it.is(Check::Renewal))
                || start.elapsed() > patience
            {
                return anyhow::Ok(found);
            }
            sleep(Duration::from_secs(1)).await;
        }
    };
    let mut found = match session.race(settle).await {
        Some(Ok(found)) => Problem::merged(found),
        Some(Err(error)) => return vec![Problem::new(Check::Api, error, "see `kbundle status`")],
        None => {
            return vec![Problem::new(
                Check::Interrupted,
                "the cluster's health was not checked",
                "see `kbundle status`",
            )];
        }
    };
    for problem in &mut found {
        problem.remedy += &checks::waiver_hint(if problem.is(Check::Images) {
            Check::Images
        } else {
            Check::Health
        });
    }
    found
}

pub async fn show_rollback(
    source: &BundleSource<'_>,
    session: &Session<'_>,
    desired: &DesiredState<'_>,
) {
    if let Some(former) = rollback_target(source.id, desired)
        && !has_failed(former, session, desired).await
    {
        let note = format!("To roll back: kbundle apply {}", former.short());
        session.access.operator.show(Event::Note(&note));
    }
}

/// Whether a host's last `apply` of this bundle did not succeed.
async fn has_failed(bundle: Digest, session: &Session<'_>, desired: &DesiredState<'_>) -> bool {
    let records = join_all(
        desired
            .selected()
            .map(|node| session.fleet.agent(node.id()).call(ReadRuns {})),
    )
    .await;
    records.into_iter().flatten().any(|runs| {
        let last = runs
            .iter()
            .rfind(|run| run.command == "apply" && run.bundle == Some(bundle));
        last.is_some_and(|run| run.result != RunResult::Succeeded)
    })
}
