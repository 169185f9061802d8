//! `apply`, `stage` and `adopt`: connect, inspect, check, plan, then act.

use std::{borrow::Cow, time::Duration};

use kbundle_bundles::{Bundle, Digest, Lock};
use kbundle_manifests::{Source, inventory::Role};
use kbundle_protocol::{GoBack, Unfinished};

use crate::{
    Access, Control, Event, Problem, Report, Stop, addons,
    adoption::{self, Adoption},
    change::Change,
    checks,
    cluster::{self, drain},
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
    /// Take over the nodes of a cluster that kbundle did not create.
    Adopt,
}

/// Where the bundle comes from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Media(&'a Bundle),
    /// The hosts' stores. `digits` begin its ID, and `signed` says that only signed bundles may be applied.
    Stored {
        digits: &'a str,
        signed: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub goal: Goal,
    /// Hash everything on the hosts again, and replace what is damaged.
    pub repair: bool,
    pub control: Control,
}

pub async fn apply(
    origin: Origin<'_>,
    access: &Access<'_>,
    options: Options,
) -> Result<(Report, Lock), Stop> {
    with_hosts(access, !options.control.dry_run, async |session| {
        let supply = match origin {
            Origin::Media(bundle) => Supply::of(bundle),
            Origin::Stored { digits, signed } => {
                session
                    .guard(Supply::recalled(session.fleet, digits, signed))
                    .await?
            }
        };
        Ok((
            converge(&supply, session, options, true).await?,
            supply.lock,
        ))
    })
    .await
}

pub(crate) async fn converge(
    supply: &Supply<'_>,
    session: &Session<'_>,
    options: Options,
    with_addons: bool,
) -> Result<Report, Stop> {
    let Session { access, fleet, .. } = session;
    if options.goal == Goal::Apply && !options.control.dry_run {
        session.guard(async { Ok(rescue(session).await?) }).await?;
    }
    let (mut observed, mut cluster, mut refusals) = (
        Cow::from(&fleet.hosts),
        session.find_cluster().await?,
        Vec::new(),
    );
    if options.goal == Goal::Adopt {
        let found = cluster.ok_or_else(|| session.no_cluster())?;
        let vip = session
            .guard(async { Ok(adoption::sealos_vip(fleet).await?) })
            .await?;
        let adoption = Adoption::new(&supply.lock, access.inventory, &fleet.hosts, found, vip);
        (observed, cluster, refusals) = (
            adoption.hosts.into(),
            Some(adoption.cluster),
            adoption.problems,
        );
    }
    let password = session
        .guard(fleet.registry_password(access.inventory))
        .await?;
    let mut site = Site::new(
        &supply.lock,
        access.inventory,
        password.as_ref(),
        &observed,
        cluster.as_ref(),
    );
    site.problems.extend(refusals);
    if options.goal == Goal::Apply && with_addons {
        session
            .guard(addons::examine(&mut site, supply, session, options.repair))
            .await?;
    }
    let hosts = session
        .guard(inspect(
            supply,
            session,
            &site,
            options.goal,
            options.repair,
        ))
        .await?;

    let (command, plan) = match options.goal {
        Goal::Apply => ("apply", plan::apply(&site, &hosts)),
        Goal::Stage => ("stage", plan::stage(&site, &hosts)),
        Goal::Adopt => ("adopt", plan::adopt(&site, &hosts)),
    };
    let occasion = Occasion {
        command,
        cluster: site.settings.name.clone(),
        bundle: Some(supply.id),
        inputs: plan::inputs(&site, &hosts),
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
    let has_finished =
        options.goal == Goal::Apply && !options.control.dry_run && report.failures.is_empty();
    if has_finished && site.entering().any(|node| node.is_control_plane()) {
        // This may have been the rest of a restore, which a later one must not take for its own beginning.
        session
            .guard(async { Ok(crate::recovery::forget_restore(&session.api).await?) })
            .await?;
    }
    if options.goal == Goal::Apply
        && !options.control.dry_run
        && let Some(former) = way_back(supply, &site)
    {
        access.operator.show(Event::Note(&format!(
            "To roll back: kbundle apply {}",
            former.short()
        )));
    }
    Ok(report)
}

/// The bundle that hosts ran until now, if they can return to it.
fn way_back(supply: &Supply, site: &Site) -> Option<Digest> {
    let is_same_minor = site.cluster?.version()?.minor == supply.lock.kubernetes.minor;
    let is_of_this_minor = |node: &&crate::site::Node| {
        node.object
            .and_then(|it| it.kubelet_version())
            .is_some_and(|it| it.minor == supply.lock.kubernetes.minor)
    };
    let former = site
        .selected()
        .filter(is_of_this_minor)
        .filter_map(|node| node.facts.receipt.bundle)
        .find(|&id| id != supply.id);
    former.filter(|_| is_same_minor && site.inventory.upgrade.keep > 0)
}

/// A run that was cut off while it tried new settings may have left the cluster without an API server.
async fn rescue(session: &Session<'_>) -> anyhow::Result<()> {
    for (index, host) in session.fleet.hosts.iter().enumerate() {
        let change = Unfinished::Settings;
        if host.selected
            && host.facts.receipt.unfinished.contains(&change)
            && session.api.wait_until_ready(Duration::ZERO).await.is_err()
        {
            session
                .fleet
                .agent(index)
                .call(GoBack {
                    change,
                    units: Vec::new(),
                })
                .await?;
        }
    }
    Ok(())
}

/// Compares the hosts with the site, and stops with all blockers if there is any.
pub(crate) async fn inspect<'a>(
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
