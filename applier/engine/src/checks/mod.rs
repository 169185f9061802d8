//! Finds every blocker before anything changes.

mod cluster;
pub mod disk;
mod host;
pub mod images;
mod network;
mod overrides;
pub mod reach;
pub mod upgrade;

use kbundle_manifests::inventory::WAIVABLE;

use crate::{
    Problem,
    site::{self, Site},
    supply::Supply,
    survey::Surveyed,
};

/// Without the media a host must hold all that it needs, and with a delta all that the base has.
pub fn supplied(supply: &Supply, host: &Surveyed) -> Option<Problem> {
    let Some(bundle) = supply.media else {
        let cause = format!("its store lacks the bundle {}", supply.id.short());
        let problem = Problem::new(
            "bundle",
            cause,
            "give the bundle's file, or leave this host out with --exclude",
        );
        return (!host.findings.missing_blobs.is_empty()).then(|| problem.on(&host.node.name));
    };
    let base = bundle.base()?;
    let carried: std::collections::BTreeSet<_> = bundle
        .carried()
        .into_iter()
        .map(|blob| blob.digest)
        .collect();
    let cause = format!("this bundle is a delta, and the host lacks its base {base}");
    let remedy =
        "deliver the base first with `kbundle stage`, or make the full bundle with `kbundle merge`";
    let lacks_base = host
        .findings
        .missing_blobs
        .keys()
        .any(|digest| !carried.contains(digest));
    lacks_base.then(|| Problem::new("base", cause, remedy).on(&host.node.name))
}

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
    let concerned = |node: &&site::Node| {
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
