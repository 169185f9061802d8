//! Tells nodes which control planes and pod ranges there are now, without the bundle's media.

use std::collections::BTreeSet;

use anyhow::Result;
use kbundle_protocol::{Configure, Part};
use serde_json::Value;

use crate::{
    cluster::{ClusterState, NODES},
    fleet::Fleet,
    observed::Observed,
    render::{self, pod_network},
    session::Session,
    site::{Site, Standing},
    supply::Supply,
};

pub struct Reroute {
    /// The host's place in the fleet.
    pub index: usize,
    pub name: String,
    pub vip: Option<Part>,
    pub routes: Option<Part>,
    /// Its part of the default pod network, and what its Node tells the others.
    bridge: Option<(Part, Value)>,
}

/// For each managed member among `hosts`, as they and the cluster will be. Each is rendered from the bundle that it runs.
pub async fn work_out(
    session: &Session<'_>,
    hosts: &[Observed],
    cluster: &ClusterState,
) -> Result<Vec<Reroute>> {
    let bundles: BTreeSet<_> = hosts
        .iter()
        .filter_map(|host| host.facts.receipt.bundle)
        .collect();
    let mut reroutes = Vec::new();
    for bundle in bundles {
        let Some(supply) = Supply::stored(session.fleet, bundle).await? else {
            continue;
        };
        let site = Site::new(
            &supply.lock,
            session.access.inventory,
            None,
            hosts,
            Some(cluster),
        );
        for node in &site.nodes {
            if node.standing == Standing::Member
                && session.fleet.hosts[node.index].selected
                && node.facts.receipt.bundle == Some(bundle)
            {
                reroutes.push(Reroute {
                    index: node.index,
                    name: node.name.to_string(),
                    bridge: node
                        .object
                        .filter(|_| {
                            site.settings.has_default_network() && node.inheritance().is_none()
                        })
                        .and_then(|object| pod_network::bridge(node, object))
                        .map(|part| (part, pod_network::address_note(node))),
                    vip: render::parts(&site, node)
                        .into_iter()
                        .find(|part| part.name == render::VIP),
                    routes: site
                        .settings
                        .has_default_network()
                        .then(|| pod_network::routes(&site, node, &cluster.nodes)),
                });
            }
        }
    }
    reroutes.sort_by_key(|reroute| reroute.index);
    Ok(reroutes)
}

impl Reroute {
    /// For a node whose own pod range may have changed too.
    pub async fn renew(&self, session: &Session<'_>) -> Result<()> {
        if let Some((part, note)) = self.bridge.clone() {
            session
                .api
                .patch(&format!("{NODES}/{}", self.name), &note)
                .await?;
            session
                .fleet
                .agent(self.index)
                .call(Configure { part })
                .await?;
        }
        self.perform(session.fleet).await
    }

    pub async fn perform(&self, fleet: &Fleet<'_>) -> Result<()> {
        for part in self.vip.iter().chain(&self.routes) {
            fleet
                .agent(self.index)
                .call(Configure { part: part.clone() })
                .await?;
        }
        Ok(())
    }
}
