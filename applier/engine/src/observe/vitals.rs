//! A look at the hosts and the cluster that waits for nothing, and gets as far as it can when they are broken.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    kube::{ApiEndpoint, ClusterState},
    model::{Certificate, HostHealth, HostId, ObservedHost},
};
use kbundle_protocol::ReadVitals;
use tokio::time::timeout;

use crate::{
    clock,
    fleet::Fleet,
    kube::{self, api::Api},
    session::Session,
};

const CLUSTER_TIME: Duration = Duration::from_secs(20);

pub async fn host<'a>(
    fleet: &Fleet<'_>,
    host: &'a ObservedHost,
    name: String,
) -> Result<HostHealth<'a>> {
    let vitals = fleet.agent(host.id).call(ReadVitals {}).await?;
    let now = clock::now_ahead_by(host.clock.0);
    let certificates = vitals
        .certificates
        .iter()
        .map(|it| Certificate::new(&name, it, now))
        .collect();
    Ok(HostHealth {
        host,
        name,
        vitals,
        certificates,
    })
}

/// Reads each host's vitals, with a problem for each host that gave none.
pub async fn hosts<'a>(session: &Session<'a>) -> (Vec<HostHealth<'a>>, Vec<Problem>) {
    let fleet = session.fleet;
    let examine = async |host: &'a ObservedHost| -> Result<HostHealth<'a>, Problem> {
        let name = host.name(session.access.inventory);
        let health = self::host(fleet, host, name.clone()).await;
        health.map_err(|error| {
            Problem::new(Check::Inspect, error, "put that right on the host").on(&name)
        })
    };
    let unreachable = fleet
        .absent
        .iter()
        .filter_map(|absent| absent.unreachable.clone());
    let mut problems: Vec<_> = fleet.blockers.iter().cloned().chain(unreachable).collect();
    let mut hosts = Vec::new();
    for result in join_all(fleet.hosts.iter().map(examine)).await {
        match result {
            Ok(host) => hosts.push(host),
            Err(problem) => problems.push(problem),
        }
    }
    (hosts, problems)
}

/// Whether each control plane's own API server is ready, by its place in the fleet.
pub async fn api_servers(
    session: &Session<'_>,
    hosts: &[HostHealth<'_>],
) -> BTreeMap<HostId, Result<ApiEndpoint>> {
    let ask = async |endpoint: ApiEndpoint| {
        (
            endpoint.host,
            Api::check_ready(session.fleet, endpoint).await,
        )
    };
    join_all(hosts.iter().filter_map(HostHealth::endpoint).map(ask))
        .await
        .into_iter()
        .collect()
}

/// The API through those servers that were ready.
pub fn ready_api<'a>(
    session: &Session<'a>,
    servers: &BTreeMap<HostId, Result<ApiEndpoint>>,
) -> Api<'a> {
    Api::through(session.fleet, servers.values().flatten().copied())
}

/// Reads the cluster's state, within a time limit. `None` when `api` has no server.
pub async fn cluster(
    session: &Session<'_>,
    api: &Api<'_>,
) -> Result<Option<ClusterState>, Problem> {
    let read = kube::read(session.fleet, api, &session.access.operator);
    timeout(CLUSTER_TIME, read).await.unwrap_or_else(|_| {
        let cause = format!(
            "the cluster could not be read within {} seconds",
            CLUSTER_TIME.as_secs()
        );
        Err(Problem::new(
            Check::Api,
            cause,
            "check the load on the control planes, and their disks",
        ))
    })
}
