//! Shrinking, wiping, saving and rebuilding a cluster: `remove`, `reset`, `backup` and `restore`.

mod archive;
mod backup;
mod remove;
mod reroute;
mod reset;
mod restore;
#[cfg(test)]
mod tests;

use anyhow::Result;
use kbundle_manifests::inventory::Inventory;
use kbundle_protocol::{Erase, paths};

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
    site::homes,
    wait::CLEANING_TIME,
};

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

/// What cleaning a host deletes, for a plan.
fn erasures(host: &Observed, inventory: &Inventory) -> Vec<String> {
    let (facts, homes) = (&host.facts, homes(host, inventory));
    let mut lines = Vec::new();
    if facts.kubernetes.api_server.is_some() {
        lines.push("deletes its copy of etcd's data and of the cluster's keys".to_owned());
    }
    if facts.receipt.membership.is_some() {
        lines.push(format!(
            "deletes its pods, with their logs and their emptyDir data in {}",
            homes.kubelet.join("pods").display()
        ));
    }
    if let Some(root) = &facts.data_directories.containerd {
        lines.push(format!(
            "deletes containerd's images and containers in {}",
            root.display()
        ));
    }
    if !facts.bundles.is_empty() {
        let store = places::store_directory(&host.host).join("store-v1");
        lines.push(format!(
            "deletes the programs in {}, and the bundles, snapshots and copies from before restores in {}",
            paths::PROGRAMS,
            store.display()
        ));
    }
    lines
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
