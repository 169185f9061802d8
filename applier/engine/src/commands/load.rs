//! `load`: puts further images on a cluster's nodes, and notes them for the nodes that join later.

use std::collections::BTreeSet;

use kbundle_bundles::{Bundle, Image};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::{self, disk},
    model::{DesiredState, Goal, Intent, RuntimeKind},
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

/// A ConfigMap holds a mebibyte.
const LARGEST_LIST: usize = 1_000_000;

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
    session.refuse(obstacles(&desired, images, forgotten))?;

    let earlier = session.guard(bundles::earlier(fleet, &source)).await?;
    session
        .guard(rebuilt::examine(&mut desired, &earlier, session))
        .await?;
    let diffs = session
        .guard(preflight::inspect(
            &source,
            session,
            &desired,
            Goal::Stage,
            false,
        ))
        .await?;
    let shortages = diffs.iter().flat_map(|diff| {
        disk::check(&desired, diff, true)
            .into_iter()
            .map(|it| it.on(&diff.node.name))
    });
    session.refuse(shortages.filter(|it| !checks::is_waived(&desired, it)))?;

    let mut plan = apply::load(&desired, &diffs);
    for diff in diffs.iter().filter(|_| !images.is_empty()) {
        let is_unserved = mirrors::obstacle(diff.node).is_some()
            || diff.awaits_consent()
            || diff.drifted(PartKind::Registry).is_some();
        plan.warnings.extend(is_unserved.then(|| format!("{}: a pod with `latest` or `imagePullPolicy: Always` cannot pull from this node yet: see `kbundle status`", diff.node.name)));
    }
    let mut context = ApplyContext::new(&desired, &diffs, session, &source, control.verbosity);
    context.delivery = Delivery::of(&desired, &plan, Goal::Apply)?;
    let run_info = RunInfo {
        to: None,
        ..run_info("load", &source, &desired, &diffs)
    };
    let mut report = run_plan(session, control, run_info, &plan, &context).await?;
    report.deliveries = context.delivery.finished();
    report.note_unreachable(fleet);
    Ok(report)
}

fn obstacles(desired: &DesiredState, images: &[Image], forgotten: &[String]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let has_signers =
        desired.inventory.signers.is_some() || desired.settings.record.signers.is_some();
    if has_signers && !desired.inventory.allow_load && !images.is_empty() {
        problems.push(Problem::new(
            Check::Signature,
            "this cluster takes only signed bundles, and nobody has signed these images",
            "put them in a bundle, or set `allow-load = true` at the top of the inventory",
        ));
    }
    let mut refuse =
        |cause: String, remedy| problems.push(Problem::new(Check::Images, cause, remedy));
    for name in BTreeSet::from_iter(images.iter().map(Image::name)) {
        let own = || images.iter().filter(|it| it.name() == name);
        let takes_it = |platform| {
            desired.selected().any(|node| {
                node.host.platform == platform && node.runtime.kind != RuntimeKind::Named
            })
        };
        if desired.lock.images.iter().any(|it| it.name() == name) {
            refuse(
                format!("the bundle has an image named {name}"),
                "give this one another tag, or put it in the next bundle",
            );
        } else if !own().any(|it| takes_it(it.platform)) {
            let platforms = Vec::from_iter(own().map(|it| it.platform.to_string())).join(" and ");
            refuse(
                format!("{name} is for {platforms}, and no node with containerd is"),
                "save it for the nodes' platform",
            );
        }
    }
    for node in desired.selected().filter(|it| !it.waives(Check::Images)) {
        let suits = |image: &Image| {
            image.platform == node.host.platform && node.runtime.kind != RuntimeKind::Named
        };
        let lacks = |name: &String| !images.iter().any(|it| it.name() == *name && suits(it));
        for name in BTreeSet::from_iter(images.iter().map(Image::name).filter(lacks)) {
            let cause = format!(
                "{} cannot get {name}: that takes containerd, and a sound image for {}",
                node.name, node.host.platform
            );
            refuse(
                cause,
                "save it for that platform too, or go on with --skip-check images; -v says why an image was not read",
            );
        }
    }
    let before = desired.cluster.map_or(&[][..], |it| &it.loaded.images);
    for name in forgotten
        .iter()
        .filter(|name| before.iter().all(|it| it.name() != **name))
    {
        refuse(
            format!("no image named {name} is loaded"),
            "see `kbundle status`",
        );
    }
    if serde_json::json!(desired.loaded).to_string().len() > LARGEST_LIST {
        refuse(
            "the cluster cannot note so many loaded images".to_owned(),
            "put them in a bundle, or let some go with --forget",
        );
    }
    problems
}
