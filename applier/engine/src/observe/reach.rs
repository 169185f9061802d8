//! Finds out whether hosts reach each other's ports. Those that are yet to join listen on theirs for a moment.

use std::net::SocketAddr;

use futures_util::future::join_all;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::reach::{ports, remedy, targets},
    model::{DesiredState, KUBELET_PORT, Node},
};
use kbundle_protocol::{Listen, TryConnect};

use crate::fleet::Fleet;

pub async fn check(desired: &DesiredState<'_>, fleet: &Fleet<'_>) -> Vec<Problem> {
    let lost = |node: &Node, error| {
        Problem::new(
            Check::Inspect,
            error,
            "bring the host back, or leave it out with --exclude",
        )
        .on(&node.name)
    };
    let listen = |open: bool| {
        join_all(desired.joining().map(move |node| async move {
            let own = ports(node, node)
                .into_iter()
                .chain([KUBELET_PORT])
                .filter(|_| open);
            let addresses = own.map(|port| SocketAddr::new(node.ip(), port)).collect();
            fleet
                .agent(node.id())
                .call(Listen { addresses })
                .await
                .err()
                .map(|error| lost(node, error))
        }))
    };
    let probe = async |node: &Node<'_>| {
        let targets = Some(targets(desired, node))
            .filter(|targets| !targets.is_empty() && !node.waives(Check::Reachability))?;
        let mut failures = match fleet.agent(node.id()).call(TryConnect { targets }).await {
            Ok(failures) => failures,
            Err(error) => return Some(lost(node, error)),
        };
        // A balancer may well turn connections away while there is no cluster behind it.
        if desired.cluster.is_none() {
            let balancer = desired.settings.endpoint.to_string();
            failures.retain(|target, why| *target != balancer || !why.refused);
        }
        let lines: String = failures
            .iter()
            .map(|(target, why)| format!("\n{target}: {why}"))
            .collect();
        let remedy = remedy(desired, failures.keys());
        (!failures.is_empty()).then(|| {
            Problem::new(
                Check::Reachability,
                format!("it cannot connect to:{lines}"),
                remedy,
            )
            .on(&node.name)
        })
    };
    let opened = listen(true).await;
    let probed = join_all(desired.nodes.iter().map(probe)).await;
    [opened, probed, listen(false).await]
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}
