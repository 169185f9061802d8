//! `apply` and `stage`: connect, inspect, check, plan, then act.

use kbundle_bundles::Bundle;
use kbundle_manifests::{Source, inventory::Role};

use crate::{
    Access, Control, Problem, Report, Stop, checks, cluster,
    execute::{Delivery, Run},
    fleet::Fleet,
    plan,
    session::{Session, with_hosts},
    site::Site,
    steps::{Occasion, conduct},
    supply::Supply,
    survey::{Depth, Surveyed, survey_to},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Only deliver and verify.
    Stage,
    Apply,
}

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub goal: Goal,
    /// Hash everything on the hosts again, and replace what is damaged.
    pub repair: bool,
    pub control: Control,
}

pub async fn apply(bundle: &Bundle, access: &Access<'_>, options: Options) -> Result<Report, Stop> {
    let supply = Supply::of(bundle);
    with_hosts(access, !options.control.dry_run, async |session| {
        converge(&supply, session, options).await
    })
    .await
}

pub(crate) async fn converge(
    supply: &Supply<'_>,
    session: &Session<'_>,
    options: Options,
) -> Result<Report, Stop> {
    let Session { access, fleet, .. } = session;
    let installing = options.goal == Goal::Apply;
    let cluster = session.find_cluster().await?;
    let password = session
        .guard(fleet.registry_password(access.inventory))
        .await?;
    let site = Site::new(
        &supply.lock,
        access.inventory,
        password.as_ref(),
        &fleet.hosts,
        cluster.as_ref(),
    );
    let hosts = session
        .guard(inspect(supply, session, &site, installing, options.repair))
        .await?;

    let (command, plan) = match options.goal {
        Goal::Apply => ("apply", plan::apply(&site, &hosts)),
        Goal::Stage => ("stage", plan::stage(&site, &hosts)),
    };
    let occasion = Occasion {
        command,
        cluster: site.settings.name.clone(),
        bundle: Some(supply.id),
        inputs: String::new(),
        hosts: hosts
            .iter()
            .map(|host| (host.node.name.to_string(), Some(host.node.index)))
            .collect(),
    };
    let mut run = Run::new(&site, session, supply, options.control.verbosity);
    run.delivery = Delivery::of(&site, &plan, options.goal)?;
    let mut report = conduct(session, options.control, occasion, &plan, &run).await?;
    report.deliveries = run.delivery.finished();
    report
        .failures
        .splice(..0, Problem::merged(fleet.unreachable()));
    Ok(report)
}

/// Compares the hosts with the site, and stops with all blockers if there is any.
pub(crate) async fn inspect<'a>(
    supply: &'a Supply<'a>,
    session: &Session<'_>,
    site: &'a Site<'a>,
    installing: bool,
    repair: bool,
) -> Result<Vec<Surveyed<'a>>, Stop> {
    let fleet = session.fleet;
    let depth = if repair {
        Depth::Everything
    } else {
        Depth::Sizes
    };
    let (hosts, mut blockers) = survey_to(depth, site, fleet, supply).await;
    let closed_ports = if installing {
        checks::reach::check(site, fleet).await
    } else {
        Vec::new()
    };
    blockers.extend(checks::run(site, &hosts, closed_ports, installing));
    blockers.extend(
        hosts
            .iter()
            .filter_map(|host| checks::delta(supply.media?, host)),
    );
    blockers.extend(founding_problem(site, fleet).filter(|_| installing));
    if blockers.is_empty() && fleet.blockers.is_empty() {
        Ok(hosts)
    } else {
        Err(session.blocked(blockers))
    }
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
