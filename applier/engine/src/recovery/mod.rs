//! Shrinking, wiping, saving and rebuilding a cluster: `remove`, `reset`, `backup` and `restore`.

mod archive;
mod backup;
mod remove;
mod reroute;
mod reset;
mod restore;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;
use kbundle_manifests::inventory::Inventory;
use kbundle_protocol::{Erase, Homes, paths};

pub use archive::Backup;
pub use backup::{Summary, backup};
pub use remove::{Removal, remove};
pub use reset::reset;
pub use restore::restore;

use crate::{
    Event, Problem, Stop,
    observed::{Observed, node_name},
    places,
    session::Session,
    site::Runtime,
};

/// For ending hundreds of pods, and deleting or moving many gigabytes.
const CLEANING_TIME: Duration = Duration::from_secs(30 * 60);

/// The name that it has in its cluster, or else the one that it would get.
fn name_of(host: &Observed, inventory: &Inventory) -> String {
    let joined = host
        .facts
        .receipt
        .membership
        .as_ref()
        .map(|it| it.node.clone());
    let planned = || node_name(host, inventory).map(|name| name.to_string());
    joined.or_else(planned).unwrap_or_else(|| host.host.label())
}

fn homes(Observed { host, facts, .. }: &Observed, inventory: &Inventory) -> Homes {
    // A runtime that no longer passes the checks is no reason to keep a node.
    let (cri_socket, containerd) = match Runtime::of(host, facts) {
        Ok(runtime) => (runtime.socket, runtime.root),
        Err(_) => (
            paths::CONTAINERD_SOCKET.into(),
            places::containerd_directory(host),
        ),
    };
    Homes {
        cri_socket,
        containerd,
        kubelet: places::kubelet_directory(host),
        etcd: places::etcd_directory(&inventory.cluster),
    }
}

async fn erase(session: &Session<'_>, index: usize) -> Result<()> {
    let (host, inventory) = (&session.fleet.hosts[index], session.access.inventory);
    let homes = homes(host, inventory);
    for left in session
        .fleet
        .agent(index)
        .send(Erase { homes }, &[], CLEANING_TIME)
        .await?
    {
        let warning = format!(
            "{}: a reboot clears what is left after this: {left}",
            name_of(host, inventory)
        );
        session.access.operator.show(Event::Warning(&warning));
    }
    Ok(())
}

/// `None` is for dry runs.
fn check_confirmation(given: Option<&str>, cluster: &str) -> Option<Problem> {
    let given = given.filter(|&given| given != cluster)?;
    Some(Problem::new(
        "confirm",
        format!("this is the cluster {cluster}, not {given}"),
        format!("check --hosts; if that is the cluster you mean, pass --confirm {cluster}"),
    ))
}

/// Stops if there is a problem, or a host has turned kbundle away. Hosts that are down are not listed as blockers.
fn refuse(session: &Session, problems: impl IntoIterator<Item = Problem>) -> Result<(), Stop> {
    let all = Problem::merged(session.fleet.blockers.iter().cloned().chain(problems));
    if all.is_empty() {
        Ok(())
    } else {
        Err(Stop::Blocked(all))
    }
}
