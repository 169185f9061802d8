//! `apply` and `stage`: connect, inspect, check, plan, then act.

use kbundle_bundles::Bundle;
use kbundle_manifests::{Source, inventory::Role};
use serde::Serialize;

use crate::{
    Access, Event, Outline, Problem, Stop, checks,
    cluster::{self, api::Api},
    execute::Run,
    fleet::Fleet,
    interrupt::Interrupts,
    plan,
    site::Site,
    survey::{Surveyed, survey},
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
    pub dry_run: bool,
    /// Take disruptive steps without asking.
    pub yes: bool,
    pub verbosity: u8,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub cluster: String,
    /// The hosts that the run covered.
    pub hosts: Vec<String>,
    pub steps: Vec<Outline>,
    pub failures: Vec<Problem>,
}

pub async fn apply(bundle: &Bundle, access: &Access<'_>, options: Options) -> Result<Report, Stop> {
    let mut interrupts = Interrupts::listen()?;
    let fleet = interrupts
        .guard(Fleet::connect(access, !options.dry_run))
        .await?;
    let report = converge(bundle, &fleet, access, options, &mut interrupts).await;
    fleet.close().await;
    report
}

async fn converge(
    bundle: &Bundle,
    fleet: &Fleet<'_>,
    access: &Access<'_>,
    options: Options,
    interrupts: &mut Interrupts,
) -> Result<Report, Stop> {
    let (operator, installing) = (&access.operator, options.goal == Goal::Apply);
    let api = Api::new(fleet);
    let read = async {
        cluster::read(fleet, &api, operator)
            .await
            .map_err(|problem| blocked(fleet, vec![problem]))
    };
    let cluster = interrupts.guard(read).await?;
    let password = interrupts
        .guard(fleet.registry_password(access.inventory))
        .await?;
    let site = Site::new(
        bundle.lock(),
        access.inventory,
        password.as_ref(),
        &fleet.hosts,
        cluster.as_ref(),
    );
    let hosts = interrupts
        .guard(inspect(bundle, fleet, &site, installing))
        .await?;

    let plan = if installing {
        plan::apply(&site, &hosts)
    } else {
        plan::stage(&site, &hosts)
    };
    plan.warnings
        .iter()
        .for_each(|warning| operator.show(Event::Warning(warning)));
    let mut report = Report {
        cluster: site.settings.name.clone(),
        hosts: hosts
            .iter()
            .map(|host| host.node.name.to_string())
            .collect(),
        steps: plan.outline(),
        failures: Problem::merged(fleet.unreachable()),
    };
    if !options.dry_run && !plan.steps.is_empty() {
        interrupts
            .guard(consent(&report.steps, access, options))
            .await?;
        operator.show(Event::Running(&report.steps));
        report.failures.extend(
            Run::new(&site, fleet, &api, bundle, operator, options.verbosity)
                .execute(&plan, interrupts)
                .await,
        );
    }
    Ok(report)
}

/// Compares the hosts with the site, and stops with all blockers if there is any.
async fn inspect<'a>(
    bundle: &'a Bundle,
    fleet: &Fleet<'_>,
    site: &'a Site<'a>,
    installing: bool,
) -> Result<Vec<Surveyed<'a>>, Stop> {
    let (hosts, mut blockers) = survey(site, fleet, bundle.packs()).await;
    let closed_ports = if installing {
        checks::reach::check(site, fleet).await
    } else {
        Vec::new()
    };
    blockers.extend(checks::run(site, &hosts, closed_ports, installing));
    blockers.extend(hosts.iter().filter_map(|host| checks::delta(bundle, host)));
    blockers.extend(founding_problem(site, fleet).filter(|_| installing));
    if blockers.is_empty() && fleet.blockers.is_empty() {
        Ok(hosts)
    } else {
        Err(blocked(fleet, blockers))
    }
}

pub(crate) fn blocked(fleet: &Fleet, problems: Vec<Problem>) -> Stop {
    let absent = fleet
        .absent
        .iter()
        .filter(|absent| absent.selected || absent.host.role == Role::ControlPlane);
    let unreachable = absent.filter_map(|absent| absent.unreachable.clone());
    Stop::Blocked(Problem::merged(
        fleet
            .blockers
            .iter()
            .cloned()
            .chain(unreachable)
            .chain(problems),
    ))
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

async fn consent(steps: &[Outline], access: &Access<'_>, options: Options) -> Result<(), Stop> {
    let line = |step: &Outline| {
        format!(
            "\n  {}: {} ({})",
            step.host.as_deref().unwrap_or("cluster"),
            step.title,
            step.details.join(", ")
        )
    };
    let disruptive: String = steps
        .iter()
        .filter(|step| step.disruptive)
        .map(line)
        .collect();
    if disruptive.is_empty() || options.yes {
        return Ok(());
    }
    let summary = format!("these steps interrupt something that works:{disruptive}");
    let remedy = match access
        .operator
        .confirm(format!("One at a time, {summary}\nGo on?"))
        .await
    {
        Some(true) => return Ok(()),
        Some(false) => "run this again when the time is right",
        None => "run this on a terminal, or with --yes",
    };
    Err(Problem::new("consent", summary, remedy).into())
}
