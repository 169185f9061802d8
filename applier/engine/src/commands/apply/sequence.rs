//! Connect, inspect, check, plan, then act.

use std::borrow::Cow;

use kbundle_bundles::{Bundle, Lock};
use kbundle_planner::{
    Problem,
    diff::{NodeDiff, bundle},
    kube::ClusterState,
    model::{DesiredState, Goal, ObservedHost, settled_name},
    plan::{adopt::Adoption, apply},
};

use super::{rescue, sealos, verify};
use crate::{
    bundle_source::{BundleSource, MediaCheck},
    fleet::Access,
    kube,
    observe::{addons, bundles, preflight},
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::{ApplyContext, Delivery},
};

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
    pub control: RunOptions,
}

pub async fn apply(
    origin: Origin<'_>,
    access: &Access<'_>,
    options: Options,
) -> Result<(Report, Lock), Error> {
    with_hosts(access, !options.control.dry_run, async |session| {
        let source = match origin {
            Origin::Media(bundle, check) => BundleSource {
                check: check.into(),
                ..BundleSource::of(bundle)
            },
            Origin::Stored(digits) => {
                let signed = access.inventory.signers.is_some();
                session
                    .guard(BundleSource::recalled(session.fleet, digits, signed))
                    .await?
            }
        };
        Ok((
            converge(&source, session, options, true).await?,
            source.lock,
        ))
    })
    .await
}

pub async fn converge(
    source: &BundleSource<'_>,
    session: &Session<'_>,
    Options {
        goal,
        repair,
        control,
    }: Options,
    with_addons: bool,
) -> Result<Report, Error> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    if goal == Goal::Apply {
        session
            .guard(rescue::rescue(source, session, control))
            .await?;
    }

    let (observed, cluster, refusals) = find(source, session, goal).await?;
    let password = session.guard(fleet.registry_password(inventory)).await?;
    let mut desired = DesiredState::new(
        &source.lock,
        inventory,
        password.as_ref(),
        &observed,
        cluster.as_ref(),
    );
    desired.problems.extend(refusals);
    desired.signers = bundles::signers(&desired)?;
    let unsigned = session
        .guard(bundles::check_signature(&desired, source, fleet))
        .await?;
    desired.problems.extend(unsigned);
    let mut examined = Vec::new();
    if goal == Goal::Apply && with_addons {
        examined = session
            .guard(addons::examine(&mut desired, source, session, repair))
            .await?;
    }
    let hosts = session
        .guard(preflight::inspect(source, session, &desired, goal, repair))
        .await?;

    let (command, mut plan) = match goal {
        Goal::Apply => ("apply", apply::apply(&desired, &hosts)),
        Goal::Stage => ("stage", apply::stage(&desired, &hosts)),
        Goal::Adopt => ("adopt", apply::adopt(&desired, &hosts)),
    };
    if !plan.steps.is_empty() {
        session.guard(source.check_media()).await?;
    }

    let mut run = ApplyContext::new(&desired, &hosts, session, source, control.verbosity);
    run.delivery = Delivery::of(&desired, &plan, goal)?;
    let from = session.guard(bundles::running(fleet, source)).await?;
    if goal == Goal::Apply && !plan.steps.is_empty() {
        plan.concerns = bundle::concerns(&from, &source.summary());
    }
    let run_info = RunInfo {
        from,
        ..run_info(command, source, &desired, &hosts)
    };
    let mut report = run_plan(session, control, run_info, &plan, &run).await?;
    report.deliveries = run.delivery.finished();
    report.left.extend(run.unproven.take().into_values());
    let completes = goal == Goal::Apply
        && !control.dry_run
        && report.failures.is_empty()
        && fleet.unreachable().is_empty();
    if completes && (!with_addons || desired.entering().any(|node| node.is_control_plane())) {
        // This may have been the rest of a restore, which a later one must not take for its own beginning.
        kube::forget_restore(&session.api).await?;
    }
    if goal == Goal::Apply
        && report.failures.is_empty()
        && (plan.steps.is_empty() || !control.dry_run)
    {
        report.failures =
            verify::trouble(session, &desired, examined, !plan.steps.is_empty()).await;
    }
    report
        .failures
        .splice(..0, Problem::merged(fleet.unreachable()));
    if goal == Goal::Apply && !control.dry_run {
        verify::show_way_back(source, session, &desired);
    }
    Ok(report)
}

/// The hosts and their cluster. To adopt them, they are seen as they will be, with what prevents that.
async fn find<'a>(
    source: &BundleSource<'_>,
    session: &Session<'a>,
    goal: Goal,
) -> Result<(Cow<'a, [ObservedHost]>, Option<ClusterState>, Vec<Problem>), Error> {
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
    } = Adoption::new(&source.lock, inventory, &fleet.hosts, cluster, vip);
    Ok((hosts.into(), Some(cluster), problems))
}

/// `remove` could not clean it, so it starts over.
fn was_removed(host: &ObservedHost, cluster: &ClusterState) -> bool {
    let is_out = |name: &str| cluster.is_fenced(name) && cluster.node(name).is_none();
    host.selected && settled_name(&host.facts).is_some_and(|name| is_out(name.as_str()))
}

fn run_info(
    command: &'static str,
    source: &BundleSource,
    desired: &DesiredState,
    hosts: &[NodeDiff],
) -> RunInfo {
    let place = |host: &NodeDiff| (host.node.name.to_string(), Some(host.node.index));
    RunInfo {
        command,
        cluster: desired.settings.name.clone(),
        from: Vec::new(),
        to: Some(source.summary()),
        inputs: apply::inputs(desired, hosts),
        hosts: hosts.iter().map(place).collect(),
    }
}
