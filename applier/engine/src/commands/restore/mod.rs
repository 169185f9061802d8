//! `restore`: one control plane starts from a backup, the workers turn to it, and `apply`'s sequence joins the others.

mod first;
mod observe;
mod steps;
mod survivor;
mod workers;

use anyhow::Result;
use kbundle_bundles::Bundle;
use kbundle_manifests::{Check, inventory::Role};
use kbundle_planner::{
    Problem,
    checks::{cluster::check_confirmation, restore as check},
    model::{DesiredState, Intent, ObservedHost, Snapshot},
    plan::restore::{self, Contents},
};
use observe::{source, was_begun};
use steps::Restorer;
pub use survivor::from_host;

use super::{apply, reroute};
use crate::{
    backup::Backup,
    bundle_source::BundleSource,
    fleet::Access,
    kube,
    observe::{bundles, preflight},
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::ApplyContext,
};

/// How the first half went.
struct FirstHalf<'a> {
    report: Report,
    source: BundleSource<'a>,
    /// The hosts for the second half.
    to_apply: Vec<String>,
    /// The workers that keep another bundle.
    to_probe: Vec<String>,
}

/// Rebuilds the control plane from a backup.
/// `confirmed` is the cluster's name as the operator gave it. A dry run needs none.
pub async fn restore(
    backup: &Backup,
    media: Option<&Bundle>,
    access: &Access<'_>,
    confirmed: Option<&str>,
    control: RunOptions,
) -> Result<Report, Error> {
    if let Some(problem) = check_confirmation(confirmed, backup.cluster()) {
        return Err(problem.into());
    }
    let first = with_hosts(access, !control.dry_run, async |session| {
        restore_first(backup, media, session, control).await
    });
    let FirstHalf {
        mut report,
        source,
        to_apply,
        to_probe,
    } = first.await?;
    if control.dry_run || to_apply.is_empty() {
        return Ok(report);
    }
    let rest = async {
        let mut second = join_others(&source, access, to_apply.clone(), control).await?;
        let was_unfinished = report.is_unfinished() || second.is_unfinished();
        let probes = !second.is_unfinished() && !to_probe.is_empty();
        report.steps = std::mem::take(&mut second.steps);
        report.deliveries.append(&mut second.deliveries);
        if probes {
            workers::route(access, &to_probe).await?;
            let (failures, unproven) = workers::probe(&limited(access, to_probe)).await?;
            // Some could not be proven while those workers had no route to them.
            if !second.left.is_empty() {
                second = join_others(&source, access, to_apply.clone(), control).await?;
            }
            second.left.extend(unproven);
            second.failures.splice(..0, failures);
        }
        let is_unfinished = was_unfinished || second.is_unfinished();
        report.left = second.left;
        report.failures.extend(Problem::merged(second.failures));
        match is_unfinished {
            true => Ok(()),
            false => finish(access, to_apply).await,
        }
    };
    if let Err(stop) = rest.await {
        report.failures.extend(stop.into_failures(Check::Restore));
    }
    Ok(report)
}

/// Deletes the mark by which the same command would resume. Until then, it keeps what is written to the restored cluster.
async fn finish(access: &Access<'_>, hosts: Vec<String>) -> Result<(), Error> {
    let first = hosts.into_iter().take(1).collect();
    with_hosts(&limited(access, first), false, async |session| {
        session.guard(kube::forget_restore(&session.api)).await
    })
    .await
}

fn limited<'a>(access: &Access<'a>, labels: Vec<String>) -> Access<'a> {
    Access {
        selection: access.selection.narrowed_to(labels),
        operator: access.operator.clone(),
        ..*access
    }
}

/// Runs `apply`'s sequence on these hosts, in a new session because the first half has changed them.
async fn join_others(
    source: &BundleSource<'_>,
    access: &Access<'_>,
    limit: Vec<String>,
    control: RunOptions,
) -> Result<Report, Error> {
    let access = limited(access, limit);
    with_hosts(&access, true, async |session| {
        apply::rejoin(source, session, control.continuing()).await
    })
    .await
}

async fn restore_first<'m>(
    backup: &Backup,
    media: Option<&'m Bundle>,
    session: &Session<'_>,
    control: RunOptions,
) -> Result<FirstHalf<'m>, Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let silent = fleet
        .absent
        .iter()
        .filter(|absent| absent.host.role == Role::ControlPlane && absent.unreachable.is_some());
    let silent = silent.map(|absent| {
        let remedy = "bring it up; or leave it out with --exclude, and keep it off until `kbundle remove` can clean it";
        Problem::new(Check::Connect, "it does not answer, and may come back with the cluster's former data", remedy).on(absent.host.label())
    });
    session.refuse(silent.chain(check::foreign_hosts(
        &fleet.hosts,
        inventory,
        backup.identity(),
    )))?;
    session.refuse(check::unknown_bundles(&fleet.hosts, inventory))?;
    let source = session.guard(source(backup, media, session)).await?;
    let password = session.guard(fleet.registry_password(inventory)).await?;

    let saved = backup.state();
    let snapshot = Snapshot {
        cluster_id: backup.identity().id,
        bytes: backup.snapshot.size,
    };
    let mut desired = DesiredState::for_restore(
        &source.lock,
        inventory,
        password.as_ref(),
        &fleet.hosts,
        &saved,
        snapshot,
    );
    // `readdress` can move a worker only once there is a cluster again.
    let moved = Vec::from_iter(desired.problems.extract_if(.., |it| it.is(Check::Address)));
    if source.id != backup.saved.bundle {
        let unsigned = session
            .guard(bundles::check_signature(&desired, &source, fleet))
            .await?;
        desired.problems.extend(unsigned);
    }
    let resumes = session.guard(was_begun(backup, session)).await?;
    let mut diffs = Vec::new();
    if !resumes {
        fleet
            .hosts
            .iter()
            .for_each(|host| session.api.forget(host.id));
        diffs = session
            .guard(preflight::inspect(
                &source,
                session,
                &desired,
                preflight::Scope::Install,
                false,
            ))
            .await?;
        session.refuse(check::check_runtime(&diffs))?;
    }
    let mut workers = session
        .guard(reroute::compute(session, &saved, Intent::Restore(snapshot)))
        .await?;
    // The restored cluster has yet to say which pod ranges there are.
    workers.iter_mut().for_each(|worker| worker.routes = None);

    let backed_up = Contents {
        effect: backup.effect(),
        has_mounted_files: !backup.mounted_files().is_empty(),
        is_from_the_past: backup.is_from_the_past(),
    };
    let mut plan = restore::plan(&desired, &diffs, &workers, &backed_up);
    plan.warnings
        .extend(warnings(backup, &source, session, resumes));
    let selected = || fleet.hosts.iter().filter(|host| host.selected);
    let run_info = RunInfo {
        command: "restore",
        cluster: backup.cluster().to_owned(),
        from: session.guard(bundles::running(fleet, &source)).await?,
        to: Some(source.summary()),
        inputs: backup.fingerprint(),
        hosts: selected()
            .map(|host| (host.name(inventory), Some(host.id)))
            .collect(),
    };
    let restorer = Restorer {
        session,
        backup,
        run: ApplyContext::new(&desired, &diffs, session, &source, control.verbosity),
    };
    let mut report = run_plan(session, control, run_info, &plan, &restorer).await?;
    report.deliveries = restorer.run.delivery.finished();

    // A worker that does not come back holds up nothing else. One that runs another bundle is not upgraded by the way.
    let is_a_workers = |&id: &usize| matches!(plan.steps[id].task, restore::Task::Reconnect(_));
    let serves = report.failed_steps.iter().all(is_a_workers)
        && !report.failures.iter().any(|it| it.is(Check::Interrupted));
    let takes_part = |host: &ObservedHost| {
        let is_blank = host.facts.receipt.membership.is_none() && media.is_some();
        let failed = report
            .failures
            .iter()
            .any(|failure| failure.hosts.contains(&host.name(inventory)));
        host.config.role == Role::ControlPlane
            || (!failed && (is_blank || host.facts.receipt.bundle == Some(source.id)))
    };
    let has_moved = |host: &ObservedHost| !host.is_control_plane() && host.is_moving();
    let to_apply = selected()
        .filter(|host| serves && takes_part(host) && !has_moved(host))
        .map(|host| host.config.label())
        .collect();
    let was_woken = |host: &ObservedHost| {
        serves && host.facts.receipt.membership.is_some() && report.failures.is_empty()
    };
    let to_probe = selected()
        .filter(|host| !takes_part(host) && was_woken(host) && !has_moved(host))
        .map(|host| host.config.label())
        .collect();
    report.note_unreachable(fleet);
    report.failures.extend(Problem::merged(moved));
    Ok(FirstHalf {
        report,
        source,
        to_apply,
        to_probe,
    })
}

fn warnings(
    backup: &Backup,
    source: &BundleSource,
    session: &Session,
    resumes: bool,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if resumes {
        warnings.push(
            "this finishes an earlier restore of the same backup, and keeps what was written since; to go back to the backup, run it once more afterwards"
                .to_owned(),
        );
    } else if source.id != backup.saved.bundle {
        warnings.push(format!(
            "the cluster ran the bundle {}, not this one",
            backup.saved.bundle.short()
        ));
    }
    if !resumes && backup.is_from_the_past() {
        warnings.push("Secrets and the site's own bindings go back too: revoke again what was revoked since the backup".to_owned());
    }
    let is_other = |host: &&ObservedHost| {
        host.config.role == Role::Worker
            && host.facts.receipt.bundle.is_some_and(|id| id != source.id)
    };
    let others = session.fleet.hosts.iter().filter(is_other);
    let others: Vec<_> = others
        .map(|host| host.name(session.access.inventory))
        .collect();
    if !others.is_empty() {
        warnings.push(format!("{} keep another bundle than the control planes get, and no kubelet may be a minor ahead of them: afterwards, apply this one", others.join(", ")));
    }
    warnings
}
