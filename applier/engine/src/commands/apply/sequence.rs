//! Connect, inspect, check, plan, then act.

use std::borrow::Cow;

use kbundle_bundles::{Bundle, Lock};
use kbundle_planner::{Problem, diff::{Surveyed, bundle}, kube::ClusterState, model::{Goal, Observed, Site, settled_name}, plan::{adopt::Adoption, apply}};

use crate::{bundle_source::{MediaCheck, Supply}, fleet::Access, kube, observe::{addons, bundles, preflight}, operator::Stop, runner::{Control, Occasion, Report, conduct}, session::{Session, with_hosts}, steps::{Delivery, Run}};
use super::{rescue, sealos, verify};









/// Where the bundle comes from.
pub enum Origin<'a> {
    Media(&'a Bundle, Option<MediaCheck>),
    /// The hosts' stores. These digits begin its ID.
    Stored(&'a str),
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
            Origin::Media(bundle, check) => Supply {
                check: check.into(),
                ..Supply::of(bundle)
            },
            Origin::Stored(digits) => {
                let signed = access.inventory.signers.is_some();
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

pub async fn converge(
    supply: &Supply<'_>,
    session: &Session<'_>,
    Options {
        goal,
        repair,
        control,
    }: Options,
    with_addons: bool,
) -> Result<Report, Stop> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    if goal == Goal::Apply {
        session
            .guard(rescue::rescue(supply, session, control))
            .await?;
    }

    let (observed, cluster, refusals) = find(supply, session, goal).await?;
    let password = session.guard(fleet.registry_password(inventory)).await?;
    let mut site = Site::new(
        &supply.lock,
        inventory,
        password.as_ref(),
        &observed,
        cluster.as_ref(),
    );
    site.problems.extend(refusals);
    site.signers = bundles::signers(&site)?;
    let unsigned = session
        .guard(bundles::check_signature(&site, supply, fleet))
        .await?;
    site.problems.extend(unsigned);
    let mut examined = Vec::new();
    if goal == Goal::Apply && with_addons {
        examined = session
            .guard(addons::examine(&mut site, supply, session, repair))
            .await?;
    }
    let hosts = session
        .guard(preflight::inspect(supply, session, &site, goal, repair))
        .await?;

    let (command, mut plan) = match goal {
        Goal::Apply => ("apply", apply::apply(&site, &hosts)),
        Goal::Stage => ("stage", apply::stage(&site, &hosts)),
        Goal::Adopt => ("adopt", apply::adopt(&site, &hosts)),
    };
    if !plan.steps.is_empty() {
        session.guard(supply.check_media()).await?;
    }

    let mut run = Run::new(&site, &hosts, session, supply, control.verbosity);
    run.delivery = Delivery::of(&site, &plan, goal)?;
    let from = session.guard(bundles::running(fleet, supply)).await?;
    if goal == Goal::Apply && !plan.steps.is_empty() {
        plan.concerns = bundle::concerns(&from, &supply.summary());
    }
    let occasion = Occasion {
        from,
        ..occasion(command, supply, &site, &hosts)
    };
    let mut report = conduct(session, control, occasion, &plan, &run).await?;
    report.deliveries = run.delivery.finished();
    report.left.extend(run.unproven.take().into_values());
    let completes = goal == Goal::Apply
        && !control.dry_run
        && report.failures.is_empty()
        && fleet.unreachable().is_empty();
    if completes && (!with_addons || site.entering().any(|node| node.is_control_plane())) {
        // This may have been the rest of a restore, which a later one must not take for its own beginning.
        kube::forget_restore(&session.api).await?;
    }
    if goal == Goal::Apply
        && report.failures.is_empty()
        && (plan.steps.is_empty() || !control.dry_run)
    {
        report.failures =
            verify::trouble(session, &site, examined, !plan.steps.is_empty()).await;
    }
    report
        .failures
        .splice(..0, Problem::merged(fleet.unreachable()));
    if goal == Goal::Apply && !control.dry_run {
        verify::show_way_back(supply, session, &site);
    }
    Ok(report)
}

/// The hosts and their cluster. To adopt them, they are seen as they will be, with what prevents that.
async fn find<'a>(
    supply: &Supply<'_>,
    session: &Session<'a>,
    goal: Goal,
) -> Result<(Cow<'a, [Observed]>, Option<ClusterState>, Vec<Problem>), Stop> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    if goal != Goal::Adopt {
        let (mut hosts, cluster) = (Cow::from(&fleet.hosts), session.find_cluster().await?);
        for (index, host) in fleet.hosts.iter().enumerate() {
            if cluster
                .as_ref()
                .is_some_and(|cluster| was_removed(host, cluster))
            {
                hosts.to_mut()[index].set_aside(inventory);
                session.api.forget(index);
            }
        }
        return Ok((hosts, cluster, Vec::new()));
    }
    let cluster = session.cluster().await?;
    let vip = session.guard(sealos::sealos_vip(fleet)).await?;
    let Adoption {
        hosts,
        cluster,
        problems,
    } = Adoption::new(&supply.lock, inventory, &fleet.hosts, cluster, vip);
    Ok((hosts.into(), Some(cluster), problems))
}

/// `remove` could not clean it, so it starts over.
fn was_removed(host: &Observed, cluster: &ClusterState) -> bool {
    let is_out = |name: &str| cluster.is_fenced(name) && cluster.node(name).is_none();
    host.selected && settled_name(&host.facts).is_some_and(|name| is_out(name.as_str()))
}

fn occasion(command: &'static str, supply: &Supply, site: &Site, hosts: &[Surveyed]) -> Occasion {
    let place = |host: &Surveyed| (host.node.name.to_string(), Some(host.node.index));
    Occasion {
        command,
        cluster: site.settings.name.clone(),
        from: Vec::new(),
        to: Some(supply.summary()),
        inputs: apply::inputs(site, hosts),
        hosts: hosts.iter().map(place).collect(),
    }
}
