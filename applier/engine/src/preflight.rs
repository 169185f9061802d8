//! What a run finds out before it plans: how the hosts differ from the site, and what blocks it.

use kbundle_manifests::{Source, inventory::Role};

use crate::{
    Goal, Problem, Stop,
    change::Change,
    checks,
    cluster::{self, drain},
    fleet::Fleet,
    session::Session,
    site::Site,
    supply::Supply,
    survey::{Depth, Surveyed, survey_to},
};

/// Compares the hosts with the site, and stops with all blockers if there is any.
pub async fn inspect<'a>(
    supply: &'a Supply<'a>,
    session: &Session<'_>,
    site: &'a Site<'a>,
    goal: Goal,
    repair: bool,
) -> Result<Vec<Surveyed<'a>>, Stop> {
    let (fleet, installing) = (session.fleet, goal != Goal::Stage);
    let depth = if repair {
        Depth::Everything
    } else {
        Depth::Sizes
    };
    let (mut hosts, mut blockers) = survey_to(depth, site, fleet, supply).await;
    let closed_ports = if installing {
        checks::reach::check(site, fleet).await
    } else {
        Vec::new()
    };
    blockers.extend(checks::run(site, &hosts, closed_ports, installing));
    blockers.extend(
        hosts
            .iter()
            .filter_map(|host| checks::supplied(supply, host)),
    );
    blockers.extend(founding_problem(site, fleet).filter(|_| installing));
    blockers.extend(checks::upgrade::unfinished_adoptions(site).filter(|_| goal == Goal::Apply));
    if !blockers.is_empty() || !fleet.blockers.is_empty() {
        return Err(session.blocked(blockers));
    }
    for host in &mut hosts {
        if goal == Goal::Apply && Change::of(site, host).programs {
            let pods = drain::movable_pods(&session.api, host.node.name.as_str()).await?;
            host.bare_pods = pods
                .iter()
                .filter(|pod| pod["metadata"]["ownerReferences"].is_null())
                .map(drain::pod_name)
                .collect();
        }
    }
    Ok(hosts)
}

/// Why no cluster may be created now, although none was found.
fn founding_problem(site: &Site, fleet: &Fleet) -> Option<Problem> {
    if site.cluster.is_some() || !fleet.blockers.is_empty() || !site.problems.is_empty() {
        return None;
    }
    let problem = |cause: &str, remedy: &str| Some(Problem::new("no-cluster", cause, remedy));
    let unreadable_ca = site
        .inventory
        .cluster
        .ca
        .iter()
        .flat_map(|ca| [&ca.cert, &ca.key])
        .find_map(|path| Source::read(path).err());
    if fleet
        .absent
        .iter()
        .any(|absent| absent.host.role == Role::ControlPlane)
    {
        let remedy = "bring them up; if they are known to hold none, leave them out with --exclude";
        problem(
            "no cluster was found, but the control planes that did not answer may hold one",
            remedy,
        )
    } else if let Some(host) = fleet
        .hosts
        .iter()
        .find(|host| !host.selected && cluster::ca_of(host).is_some())
    {
        problem(
            &format!(
                "{} holds a cluster that is unfinished or down",
                host.host.label()
            ),
            "include that host in the run, or bring its cluster up",
        )
    } else if fleet.hosts.iter().any(|host| !host.host.managed) {
        problem(
            "the control planes with managed = false are in no kubeadm cluster",
            "check their addresses, or let kbundle manage them",
        )
    } else if site.founder().is_none() {
        problem(
            "there is no cluster yet, and no control plane in this run to create one",
            "include a control plane",
        )
    } else {
        unreadable_ca.map(|error| Problem::new("ca", error, "correct `ca` under [cluster]"))
    }
}
