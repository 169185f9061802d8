//! Finds every blocker before anything changes.

mod cluster;
pub mod disk;
mod host;
mod network;
mod overrides;
pub mod reach;
pub mod upgrade;

use kbundle_manifests::inventory::WAIVABLE;

use crate::{diff::Surveyed, model::{self, Site}, problem::Problem};

/// With `installing` off, only what a delivery needs is checked.
pub fn run(
    site: &Site,
    surveyed: &[Surveyed],
    found_elsewhere: Vec<Problem>,
    installing: bool,
) -> Vec<Problem> {
    let mut problems = site.problems.clone();
    for surveyed in surveyed {
        let node = surveyed.node;
        let mut found = host::platform(site, node);
        found.extend(disk::check(site, surveyed, installing));
        if installing {
            found.extend(host::check(site, node));
            found.extend(network::check_node(site, node));
            found.extend(cluster::check_node(site, surveyed));
            found.extend(upgrade::check_node(surveyed));
            found.extend(overrides::check_node(site, surveyed));
        }
        problems.extend(found.into_iter().map(|problem| problem.on(&node.name)));
    }
    if installing {
        problems.extend(network::check(site));
        problems.extend(cluster::check(site));
        problems.extend(overrides::check(site));
        problems.extend(upgrade::check(site, surveyed));
    }
    problems.extend(found_elsewhere);
    problems.retain(|problem| !is_waived(site, problem.name, problem));
    for problem in problems
        .iter_mut()
        .filter(|problem| WAIVABLE.contains(&problem.name))
    {
        problem.remedy += &waiver_hint(problem.name);
    }
    problems
}

/// Whether a host that the problem concerns waives this check.
pub fn is_waived(site: &Site, check: &str, problem: &Problem) -> bool {
    let concerned = |node: &&model::Node| {
        problem.hosts.is_empty() || problem.hosts.contains(&node.name.to_string())
    };
    WAIVABLE.contains(&check)
        && site
            .nodes
            .iter()
            .filter(concerned)
            .any(|node| node.waives(check))
}

pub fn waiver_hint(check: &str) -> String {
    format!("\n(to go on regardless: --skip-check {check})")
}
