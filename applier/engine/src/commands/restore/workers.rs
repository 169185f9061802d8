//! The end of a restore for the workers that keep another bundle, which its `apply` leaves out.

use std::collections::BTreeSet;

use anyhow::Context;
use futures_util::future::{join_all, try_join_all};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    model::{DesiredState, Intent, Node},
};

use crate::{
    bundle_source::BundleSource,
    commands::reroute,
    fleet::Access,
    kube,
    operator::Error,
    probe::{self, Probe},
    session::with_hosts,
    wait::TIME_LIMIT,
};

/// Gives every node routes to these workers. One that joined after the backup has registered anew, and may have another pod
/// range.
pub async fn route(access: &Access<'_>, labels: &[String]) -> Result<(), Error> {
    with_hosts(access, true, async |session| {
        let fleet = session.fleet;
        let hosts = fleet
            .hosts
            .iter()
            .filter(|host| labels.contains(&host.config.label()));
        let names = Vec::from_iter(hosts.map(|host| host.name(access.inventory)));
        let watched = [kube::path::all::<k8s_openapi::api::core::v1::Node>()];
        let have_ranges = kube::watch::until(&session.api, &watched, TIME_LIMIT, async || {
            let nodes = kube::nodes(&session.api).await?;
            let gives_ranges = nodes.iter().any(|it| !it.pod_cidrs.is_empty());
            let mut own = nodes
                .iter()
                .filter(|it| gives_ranges && names.contains(&it.name));
            Ok(own
                .find(|it| it.pod_cidrs.is_empty())
                .map_or(Ok(()), |it| Err(format!("{} has no pod range", it.name))))
        });
        session.guard(have_ranges).await?;
        let cluster = session.cluster().await?;
        let reroutes = session
            .guard(reroute::compute(session, &cluster, Intent::Inspect))
            .await?;
        session
            .guard(try_join_all(
                reroutes.iter().map(|it| reroute::renew(session, it)),
            ))
            .await?;
        Ok(())
    })
    .await
}

/// Probes the selected workers, each with the pause image of its own bundle. Returns the failures, and what could not be proven.
pub async fn probe(access: &Access<'_>) -> Result<(Vec<Problem>, Vec<String>), Error> {
    with_hosts(access, false, async |session| {
        let (fleet, cluster) = (session.fleet, session.cluster().await?);
        let workers = fleet.hosts.iter().filter(|host| host.selected);
        let bundles = BTreeSet::from_iter(workers.filter_map(|host| host.facts.receipt.bundle));
        let lost = fleet
            .unreachable()
            .into_iter()
            .chain(fleet.blockers.iter().cloned());
        let (mut failures, mut unproven) = (Vec::from_iter(lost), Vec::new());
        for id in bundles {
            let stored = async {
                let source = BundleSource::stored(fleet, id).await?;
                source.with_context(|| format!("no host keeps the bundle {}", id.short()))
            };
            let source = session.guard(stored).await?;
            let desired = DesiredState::new(
                &source.lock,
                access.inventory,
                None,
                &fleet.hosts,
                Some(&cluster),
                Intent::Inspect,
            );
            let is_due = |node: &&Node| {
                node.facts().receipt.bundle == Some(id)
                    && desired.can_run_pods()
                    && !node.waives(Check::Probe)
            };
            let limit = access.inventory.upgrade.return_timeout;
            let probe = async |node| {
                (
                    node,
                    Probe::new(&desired, fleet, &session.api, node, limit)
                        .run()
                        .await,
                )
            };
            for (node, outcome) in session
                .look(join_all(desired.selected().filter(is_due).map(probe)))
                .await?
            {
                match outcome {
                    Ok(gap) => unproven.extend(gap.map(|gap| gap.on(node))),
                    Err(error) => failures.push(probe::problem(&error).on(&node.name)),
                }
            }
        }
        Ok((failures, unproven))
    })
    .await
}
