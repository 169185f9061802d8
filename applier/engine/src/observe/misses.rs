//! The images that nodes were asked for and never found.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::future::try_join_all;
use kbundle_planner::model::{ObservedHost, data_dirs_of};
use kbundle_protocol::ReadMisses;

use crate::session::Session;

/// Each name, with the hosts that were asked.
pub type Misses = BTreeMap<String, BTreeSet<String>>;

pub async fn read(session: &Session<'_>) -> Result<Misses> {
    let inventory = session.access.inventory;
    let ask = async |host: &ObservedHost| {
        let socket = data_dirs_of(host, inventory).cri_socket;
        anyhow::Ok((
            host.name(inventory),
            session
                .fleet
                .agent(host.id)
                .call(ReadMisses { socket })
                .await?,
        ))
    };
    let mut misses = Misses::new();
    for (host, names) in
        try_join_all(session.fleet.hosts.iter().filter(|it| it.selected).map(ask)).await?
    {
        names
            .into_iter()
            .for_each(|name| _ = misses.entry(name).or_default().insert(host.clone()));
    }
    Ok(misses)
}
