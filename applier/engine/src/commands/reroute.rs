//! Tells nodes which control planes and pod ranges there are now, without the bundle's media.

use std::collections::BTreeSet;

use anyhow::Result;
use kbundle_planner::{
    kube::ClusterState,
    model::{DesiredState, Intent, JoinState},
    plan::Reroute,
    render::{self, pod_network},
};
use kbundle_protocol::{Configure, PartKind};

use crate::{bundle_source::BundleSource, fleet::Fleet, kube, session::Session};

/// The routes and the VIP of each selected member, for the cluster as it will be. Each is rendered from the bundle that it runs.
pub async fn compute(
    session: &Session<'_>,
    cluster: &ClusterState,
    intent: Intent<'_>,
) -> Result<Vec<Reroute>> {
    let hosts = &session.fleet.hosts;
    let bundles: BTreeSet<_> = hosts
        .iter()
        .filter_map(|host| host.facts.receipt.bundle)
        .collect();
    let mut reroutes = Vec::new();
    for bundle in bundles {
        let Some(source) = BundleSource::stored(session.fleet, bundle).await? else {
            continue;
        };
        let desired = DesiredState::new(
            &source.lock,
            session.access.inventory,
            None,
            hosts,
            Some(cluster),
            intent,
        );
        for node in &desired.nodes {
            if node.join_state == JoinState::Member
                && node.host.selected
                && node.facts().receipt.bundle == Some(bundle)
            {
                reroutes.push(Reroute {
                    host: node.id(),
                    name: node.name.to_string(),
                    bridge: node
                        .object
                        .filter(|_| {
                            desired.settings.has_default_network()
                                && node.adopted_config().is_none()
                        })
                        .and_then(|object| pod_network::bridge(node, object))
                        .map(|part| (part, pod_network::address_note(node))),
                    vip: render::parts(&desired, node)
                        .into_iter()
                        .find(|part| part.kind == PartKind::Vip),
                    routes: desired
                        .settings
                        .has_default_network()
                        .then(|| pod_network::routes(&desired, node, &desired.peers)),
                });
            }
        }
    }
    reroutes.sort_by_key(|reroute| reroute.host);
    Ok(reroutes)
}

/// Like [`perform`], for a node whose own pod range may have changed too.
pub async fn renew(session: &Session<'_>, reroute: &Reroute) -> Result<()> {
    if let Some((part, note)) = reroute.bridge.clone() {
        session.api.patch(&kube::node(&reroute.name), &note).await?;
        session
            .fleet
            .agent(reroute.host)
            .call(Configure { part })
            .await?;
    }
    perform(session.fleet, reroute).await
}

pub async fn perform(fleet: &Fleet<'_>, reroute: &Reroute) -> Result<()> {
    for part in reroute.vip.iter().chain(&reroute.routes) {
        fleet
            .agent(reroute.host)
            .call(Configure { part: part.clone() })
            .await?;
    }
    Ok(())
}
