//! Whether the floating IP is free before it is set up, and serves afterwards.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem, checks::floating_ip::REMEDY, kube::ApiEndpoint, model::DesiredState,
};
use kbundle_protocol::FindNeighbour;

use crate::{fleet::Fleet, kube::api::Api};

pub const SEE: &str = "see `journalctl -u kbundle-maintenance` on the control planes, and whether the network lets them use a further address";

pub async fn taken(desired: &DesiredState<'_>, fleet: &Fleet<'_>) -> Option<Problem> {
    let ip = desired.inventory.cluster.floating_ip?;
    if fleet
        .hosts
        .iter()
        .any(|host| host.facts.floating_ip == Some(ip))
    {
        return None;
    }
    let node = desired
        .nodes
        .iter()
        .find(|node| node.is_control_plane() && node.is_beside(ip))?;
    match fleet.agent(node.id()).call(FindNeighbour { ip }).await {
        Ok(is_taken) => is_taken.then(|| {
            Problem::new(
                Check::FloatingIp,
                format!("another machine has the floating IP {ip}"),
                REMEDY,
            )
        }),
        Err(error) => Some(Problem::new(Check::FloatingIp, error, REMEDY).on(&node.name)),
    }
}

/// Waits until an API server is ready there, with a certificate for that address.
pub async fn await_api(
    fleet: &Fleet<'_>,
    api: &Api<'_>,
    ip: IpAddr,
    patience: Duration,
) -> Result<()> {
    let own = api.current().context("no control plane is up")?;
    let floating = ApiEndpoint {
        host: own.host,
        address: SocketAddr::new(ip, own.address.port()),
    };
    let ready = Api::through(fleet, [floating])
        .wait_until_ready(patience)
        .await;
    ready
        .map(drop)
        .with_context(|| format!("the API does not serve at the floating IP {ip}"))
}
