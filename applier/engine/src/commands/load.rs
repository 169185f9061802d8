//! `load`: puts further images on a cluster's nodes, and notes them for the nodes that join later.

use kbundle_bundles::Bundle;
use kbundle_planner::{
    checks,
    model::{DesiredState, Intent},
    plan::apply,
    render::mirrors,
};
use kbundle_protocol::PartKind;

use super::apply::run_info;
use crate::{
    bundle_source::BundleSource,
    fleet::Access,
    observe::{bundles, preflight, rebuilt},
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::{ApplyContext, Delivery},
};

/// `media` holds only images. Those with the `forgotten` names are no longer kept.
pub async fn load(
    media: Option<&Bundle>,
    forgotten: &[String],
    access: &Access<'_>,
    control: RunOptions,
) -> Result<Report, Error> {
    with_hosts(access, !control.dry_run, async |session| {
        run(media, forgotten, session, control).await
    })
    .await
}

async fn run(
    media: Option<&Bundle>,
    forgotten: &[String],
    session: &Session<'_>,
    control: RunOptions,
) -> Result<Report, Error> {
    let (inventory, fleet, cluster) = (
        session.access.inventory,
        session.fleet,
        session.cluster().await?,
    );
    let (running, ids) = bundles::of_members(session).await?;
    // The plan is for the bundle that runs, and the packs come from the archives.
    let source = BundleSource { media, ..running };
    let mut desired = DesiredState::new(
        &source.lock,
        inventory,
        None,
        &fleet.hosts,
        Some(&cluster),
        Intent::InspectOnly(&ids),
    );
    let images = media.map_or(&[][..], |it| &it.lock().images);
    desired.loaded = cluster.loaded.with(images, forgotten);
    session.refuse(checks::load::blockers(&desired, images, forgotten))?;

    let earlier = session.guard(bundles::earlier(fleet, &source)).await?;
    session
        .guard(rebuilt::examine(&mut desired, &earlier, session))
        .await?;
    let diffs = session
        .guard(preflight::inspect(
            &source,
            session,
            &desired,
            preflight::Scope::Delivery,
            false,
        ))
        .await?;
    session.refuse(checks::load::shortages(&desired, &diffs))?;

    let mut plan = apply::load(&desired, &diffs);
    for diff in diffs.iter().filter(|_| !images.is_empty()) {
        let is_unserved = mirrors::obstacle(diff.node).is_some()
            || diff.awaits_consent()
            || diff.drifted(PartKind::Registry).is_some();
        plan.warnings.extend(is_unserved.then(|| format!("{}: a pod with `latest` or `imagePullPolicy: Always` cannot pull from this node yet: see `kbundle status`", diff.node.name)));
    }
    let mut context = ApplyContext::new(&desired, &diffs, session, &source, control.verbosity);
    context.delivery = Delivery::of(&desired, &plan)?;
    let run_info = RunInfo {
        to: None,
        ..run_info("load", &source, &desired, &diffs)
    };
    let mut report = run_plan(session, control, run_info, &plan, &context).await?;
    report.deliveries = context.delivery.finished();
    report.note_unreachable(fleet);
    Ok(report)
}
