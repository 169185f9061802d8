//! Connect, inspect, check, plan, then act.

use kbundle_bundles::{Bundle, Lock};
use kbundle_manifests::Check;
use kbundle_planner::{
    diff::{NodeDiff, bundle},
    model::{DesiredState, Intent},
    plan::{adopt, apply},
};

use super::{
    goal::{Goal, Purpose},
    rescue, sealos, verify,
};
use crate::{
    bundle_source::{BundleSource, MediaCheck},
    fleet::Access,
    kube,
    observe::{addons, bundles, preflight, rebuilt},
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
        let purpose = Purpose::Command(options.goal);
        let report = converge(&source, session, purpose, options.repair, options.control).await?;
        Ok((report, source.lock))
    })
    .await
}

/// Joins the other hosts to a restored control plane.
pub async fn rejoin(
    source: &BundleSource<'_>,
    session: &Session<'_>,
    control: RunOptions,
) -> Result<Report, Error> {
    converge(source, session, Purpose::Rejoin, false, control).await
}

async fn converge(
    source: &BundleSource<'_>,
    session: &Session<'_>,
    purpose: Purpose,
    repair: bool,
    control: RunOptions,
) -> Result<Report, Error> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    if purpose.converges() {
        session
            .guard(rescue::rescue(source, session, control))
            .await?;
    }

    let (cluster, adoption, refusals) = match purpose {
        Purpose::Command(Goal::Stage | Goal::Apply) | Purpose::Rejoin => {
            (session.find_cluster().await?, None, Vec::new())
        }
        Purpose::Command(Goal::Adopt) => {
            let cluster = session.cluster().await?;
            let vip = session.guard(sealos::sealos_vip(fleet)).await?;
            let (adoption, refusals) =
                adopt::examine(&source.lock, inventory, &fleet.hosts, &cluster, vip);
            (Some(cluster), Some(adoption), refusals)
        }
    };
    let password = session.guard(fleet.registry_password(inventory)).await?;
    let mut desired = DesiredState::new(
        &source.lock,
        inventory,
        password.as_ref(),
        &fleet.hosts,
        cluster.as_ref(),
        adoption.as_ref().map_or(Intent::Apply, Intent::Adopt),
    );
    for node in desired.nodes.iter().filter(|node| node.rejoins) {
        session.api.forget(node.id());
    }
    desired.problems.extend(refusals);
    desired.signers = bundles::signers(&desired)?;
    let unsigned = session
        .guard(bundles::check_signature(&desired, source, fleet))
        .await?;
    desired.problems.extend(unsigned);
    let mut examined = Vec::new();
    if purpose == Purpose::Command(Goal::Apply) {
        let earlier = session.guard(bundles::earlier(fleet, source)).await?;
        session
            .guard(rebuilt::examine(&mut desired, &earlier, session))
            .await?;
        examined = session
            .guard(addons::examine(
                &mut desired,
                source,
                &earlier,
                session,
                repair,
            ))
            .await?;
    } else if purpose == Purpose::Rejoin && cluster.is_some() {
        examined = session.guard(addons::begun(&desired, session)).await?;
    }
    let diffs = session
        .guard(preflight::inspect(
            source,
            session,
            &desired,
            purpose.scope(),
            repair,
        ))
        .await?;

    let (command, mut plan) = match purpose {
        Purpose::Command(Goal::Apply) => ("apply", apply::apply(&desired, &diffs)),
        Purpose::Command(Goal::Stage) => ("stage", apply::stage(&desired, &diffs)),
        Purpose::Command(Goal::Adopt) => ("adopt", apply::adopt(&desired, &diffs)),
        Purpose::Rejoin => ("apply", apply::rejoin(&desired, &diffs)),
    };
    if !plan.steps.is_empty() {
        session.guard(source.check_media()).await?;
    }

    let mut run = ApplyContext::new(&desired, &diffs, session, source, control.verbosity);
    run.delivery = Delivery::of(&desired, &plan)?;
    run.delivery.staging = purpose == Purpose::Command(Goal::Stage);
    let from = session.guard(bundles::running(fleet, source)).await?;
    if purpose.converges() && !plan.steps.is_empty() {
        plan.concerns = bundle::concerns(&from, &source.summary());
    }
    let run_info = RunInfo {
        from,
        ..run_info(command, source, &desired, &diffs)
    };
    let mut report = run_plan(session, control, run_info, &plan, &run).await?;
    report.deliveries = run.delivery.finished();
    report.left.extend(run.unproven.take().into_values());

    let completes = purpose == Purpose::Command(Goal::Apply)
        && !control.dry_run
        && report.failures.is_empty()
        && fleet.unreachable().is_empty();
    let is_whole =
        inventory.hosts.iter().filter(|it| it.managed).count() == desired.selected().count();
    if completes && (is_whole || desired.joining().any(|node| node.is_control_plane())) {
        // This may have been the rest of a restore, which a later one must not take for its own beginning.
        let forgotten = session.guard(kube::forget_restore(&session.api)).await;
        report.failures.extend(
            forgotten
                .err()
                .into_iter()
                .flat_map(|it| it.into_failures(Check::Api)),
        );
    }
    if purpose.converges()
        && report.failures.is_empty()
        && (plan.steps.is_empty() || !control.dry_run)
    {
        report.failures =
            verify::health_problems(session, &desired, examined, !plan.steps.is_empty()).await;
    }
    report.note_unreachable(fleet);
    if purpose.converges() && !control.dry_run {
        session
            .race(verify::show_rollback(source, session, &desired))
            .await;
    }
    Ok(report)
}

pub fn run_info(
    command: &'static str,
    source: &BundleSource,
    desired: &DesiredState,
    diffs: &[NodeDiff],
) -> RunInfo {
    let place = |diff: &NodeDiff| (diff.node.name.to_string(), Some(diff.node.id()));
    RunInfo {
        command,
        cluster: desired.settings.name.clone(),
        from: Vec::new(),
        to: Some(source.summary()),
        inputs: apply::inputs(desired, diffs),
        hosts: diffs.iter().map(place).collect(),
    }
}
