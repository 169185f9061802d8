//! The end of a restore for the workers that keep another bundle, which its `apply` leaves out.

use anyhow::Context;
use futures_util::future::{join_all, try_join_all};

use crate::{
    Access, Problem, Stop, cluster,
    observed::Observed,
    probe::{self, Probe},
    recovery::{name_of, reroute},
    session::with_hosts,
    site::Site,
    supply::Supply,
    wait::{TIME_LIMIT, until_within},
};

/// One that joined after the backup has registered anew, and may have another pod range. Every node learns of those.
pub async fn route(access: &Access<'_>, labels: &[String]) -> Result<(), Stop> {
    with_hosts(access, true, async |session| {
        let fleet = session.fleet;
        let hosts = fleet
            .hosts
            .iter()
            .filter(|host| labels.contains(&host.host.label()));
        let names = Vec::from_iter(hosts.map(|host| name_of(host, access.inventory)));
        let have_ranges = until_within(TIME_LIMIT, async || {
            let nodes = cluster::nodes(&session.api).await?;
            let gives_ranges = nodes.iter().any(|it| !it.spec.pod_cidrs.is_empty());
            let mut own = nodes
                .iter()
                .filter(|it| gives_ranges && names.contains(&it.metadata.name));
            Ok(own
                .find(|it| it.spec.pod_cidrs.is_empty())
                .map_or(Ok(()), |it| {
                    Err(format!("{} has no pod range", it.metadata.name))
                }))
        });
        session.guard(have_ranges).await?;
        let cluster = session.cluster().await?;
        let reroutes = session
            .guard(reroute::work_out(session, &fleet.hosts, &cluster))
            .await?;
        session
            .guard(try_join_all(reroutes.iter().map(|it| it.renew(session))))
            .await?;
        Ok(())
    })
    .await
}

/// Each with the pause image of the bundle that it runs.
pub async fn probe(access: &Access<'_>) -> Result<Vec<Problem>, Stop> {
    with_hosts(access, false, async |session| {
        let (fleet, cluster) = (session.fleet, session.cluster().await?);
        let probe =
            async |(index, host): (usize, &Observed)| {
                let id = host.facts.receipt.bundle.context("it has no bundle")?;
                let supply = Supply::stored(fleet, id)
                    .await?
                    .context("no host keeps its bundle")?;
                let site = Site::new(
                    &supply.lock,
                    access.inventory,
                    None,
                    &fleet.hosts,
                    Some(&cluster),
                );
                match site.nodes.iter().find(|node| {
                    node.index == index && site.can_run_pods() && !node.waives("probe")
                }) {
                    Some(node) => Probe::new(
                        &site,
                        fleet,
                        &session.api,
                        node,
                        access.inventory.upgrade.return_timeout,
                    )
                    .run()
                    .await
                    .map(drop),
                    None => Ok(()),
                }
            };
        let workers = fleet
            .hosts
            .iter()
            .enumerate()
            .filter(|(_, host)| host.selected);
        let problem = async |(index, host)| {
            Some(
                probe::problem(&probe((index, host)).await.err()?)
                    .on(name_of(host, access.inventory)),
            )
        };
        Ok(session
            .look(join_all(workers.map(problem)))
            .await?
            .into_iter()
            .flatten()
            .collect())
    })
    .await
}
