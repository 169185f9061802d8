//! Finds every blocker before anything changes.

pub mod certificates;
pub mod cluster;
pub mod disk;
pub mod floating_ip;
pub mod health;
mod host;
pub(crate) mod leftovers;
pub mod load;
mod network;
mod overrides;
pub mod reach;
pub mod readdress;
pub mod restore;
pub mod rotate;
pub mod status;
pub mod upgrade;

use kbundle_manifests::Check;

use crate::{
    diff::NodeDiff,
    model::{self, DesiredState},
    problem::Problem,
};

/// Every blocker that no host waives. With `installing` off, only what a delivery needs is checked.
pub fn run(
    desired: &DesiredState,
    diffs: &[NodeDiff],
    found_elsewhere: Vec<Problem>,
    installing: bool,
) -> Vec<Problem> {
    let mut problems = desired.problems.clone();
    for diff in diffs {
        let node = diff.node;
        let mut found = host::platform(desired, node);
        found.extend(disk::check(desired, diff, installing));
        if installing {
            found.extend(host::check(desired, node));
            found.extend(host::cgroup_v1(desired, diff));
            found.extend(leftovers::check(desired, diff));
            found.extend(network::check_node(desired, node));
            found.extend(cluster::check_node(desired, diff));
            found.extend(upgrade::check_node(diff));
            found.extend(overrides::check_node(desired, diff));
            found.extend(host::contested_files(desired, diff));
        }
        problems.extend(found.into_iter().map(|problem| problem.on(&node.name)));
    }
    if installing {
        problems.extend(network::check(desired));
        problems.extend(floating_ip::check(desired));
        problems.extend(cluster::check(desired));
        problems.extend(overrides::check(desired));
        problems.extend(upgrade::check(desired, diffs));
    }
    problems.extend(found_elsewhere);
    unwaived(desired, problems)
}

/// Drops the problems that are waived, and says how to waive the others.
fn unwaived(desired: &DesiredState, mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.retain(|problem| !is_waived(desired, problem));
    for problem in &mut problems {
        problem.remedy.extend(
            problem
                .check()
                .filter(|it| it.is_waivable())
                .map(waiver_hint),
        );
    }
    problems
}

/// Whether a host that the problem concerns waives the check that found it.
pub fn is_waived(desired: &DesiredState, problem: &Problem) -> bool {
    problem
        .check()
        .is_some_and(|check| is_waived_by(desired, check, problem))
}

/// Whether a host that the problem concerns waives `check`, whichever check found it.
pub fn is_waived_by(desired: &DesiredState, check: Check, problem: &Problem) -> bool {
    let concerned = |node: &&model::Node| {
        problem.hosts.is_empty() || problem.hosts.contains(&node.name.to_string())
    };
    desired
        .nodes
        .iter()
        .filter(concerned)
        .any(|node| node.waives(check))
}

pub fn waiver_hint(check: Check) -> String {
    format!("\n(to go on regardless: --skip-check {check})")
}
