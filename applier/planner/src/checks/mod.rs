//! Finds every blocker before anything changes.

mod cluster;
pub mod disk;
mod host;
mod network;
mod overrides;
pub mod reach;
pub mod upgrade;

use kbundle_manifests::inventory::WAIVABLE;

use crate::{
    diff::NodeDiff,
    model::{self, DesiredState},
    problem::Problem,
};

/// With `installing` off, only what a delivery needs is checked.
pub fn run(
    desired: &DesiredState,
    diffs: &[NodeDiff],
    found_elsewhere: Vec<Problem>,
    installing: bool,
) -> Vec<Problem> {
    let mut problems = desired.problems.clone();
    for diffs in diffs {
        let node = diffs.node;
        let mut found = host::platform(desired, node);
        found.extend(disk::check(desired, diffs, installing));
        if installing {
            found.extend(host::check(desired, node));
            found.extend(network::check_node(desired, node));
            found.extend(cluster::check_node(desired, diffs));
            found.extend(upgrade::check_node(diffs));
            found.extend(overrides::check_node(desired, diffs));
        }
        problems.extend(found.into_iter().map(|problem| problem.on(&node.name)));
    }
    if installing {
        problems.extend(network::check(desired));
        problems.extend(cluster::check(desired));
        problems.extend(overrides::check(desired));
        problems.extend(upgrade::check(desired, diffs));
    }
    problems.extend(found_elsewhere);
    problems.retain(|problem| !is_waived(desired, problem.name, problem));
    for problem in problems
        .iter_mut()
        .filter(|problem| WAIVABLE.contains(&problem.name))
    {
        problem.remedy += &waiver_hint(problem.name);
    }
    problems
}

/// Whether a host that the problem concerns waives this check.
pub fn is_waived(desired: &DesiredState, check: &str, problem: &Problem) -> bool {
    let concerned = |node: &&model::Node| {
        problem.hosts.is_empty() || problem.hosts.contains(&node.name.to_string())
    };
    WAIVABLE.contains(&check)
        && desired
            .nodes
            .iter()
            .filter(concerned)
            .any(|node| node.waives(check))
}

pub fn waiver_hint(check: &str) -> String {
    format!("\n(to go on regardless: --skip-check {check})")
}
