//! What an earlier install or the site has left on a host that would defeat a new node, or stall an upgrade.

mod files;
pub mod forwarding;
mod network;
pub mod policy_routing;
mod proxy;
#[cfg(test)]
mod tests;

use kbundle_manifests::Check;
pub use network::is_a_pod_networks;

use crate::{
    diff::{NodeDiff, change::Change},
    model::{DesiredState, JoinState},
    problem::Problem,
};

pub fn check(desired: &DesiredState, diff: &NodeDiff) -> Vec<Problem> {
    let (node, change) = (diff.node, Change::of(desired, diff));
    let is_new = node.join_state == JoinState::Fresh && !node.rejoins;
    let mut found = Vec::new();
    if is_new || change.control_plane || change.settings.is_some() {
        found.extend(files::twins(node));
    }
    if is_new || (change.programs && node.adopted_config().is_none()) {
        found.extend(files::drop_ins(node, is_new));
    }
    if is_new {
        found.extend(files::of_new_node(desired, node));
        found.extend(network::check(desired, node));
        found.extend(proxy::check(desired, node));
    }
    found
}

fn problem(cause: String, remedy: String) -> Problem {
    Problem::new(Check::Leftovers, cause, remedy)
}
