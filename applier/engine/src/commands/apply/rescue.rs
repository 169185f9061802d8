//! Brings an API server back that a cut-off run left with bad settings, or without some of its files.

use std::time::Duration;

use kbundle_manifests::Check;
use kbundle_planner::Problem;
use kbundle_protocol::{Checkpoint, Rollback, Unfinished};

use crate::{
    bundle_source::BundleSource,
    operator::{Error, Event},
    runner::RunOptions,
    session::Session,
};

/// Puts back the settings that a cut-off run was trying, if no API server answers.
pub async fn rescue(
    source: &BundleSource<'_>,
    session: &Session<'_>,
    control: RunOptions,
) -> Result<(), Error> {
    if !control.dry_run {
        put_back_lost_files(session).await?;
    }
    let change = Unfinished::Settings;
    for host in &session.fleet.hosts {
        if !host.selected
            || !host.facts.receipt.unfinished.contains(&change)
            || session.api.wait_until_ready(Duration::ZERO).await.is_ok()
        {
            continue;
        }
        let name = host.config.label();
        let forbidding = [
            control.dry_run.then_some("--dry-run"),
            control.expected_plan.map(|_| "--expect-plan"),
        ];
        let flags = Vec::from_iter(forbidding.into_iter().flatten()).join(" and ");
        if !flags.is_empty() {
            let cause = "a change of its settings is unfinished, and no API server answers";
            let remedy = format!(
                "if that run was cut off, apply without {flags}, which first puts the former settings back"
            );
            return Err(session.blocked(vec![
                Problem::new(Check::Unfinished, cause, remedy).on(&name),
            ]));
        }
        source.check_media().await?;
        session.access.operator.show(Event::Note(&format!(
            "No API server answers: putting back the settings that {name} had before the last run"
        )));
        session
            .fleet
            .agent(host.id)
            .call(Rollback {
                change,
                units: Vec::new(),
            })
            .await?;
    }
    Ok(())
}

/// A power cut inside `kubeadm upgrade` can leave a manifest or a certificate empty.
async fn put_back_lost_files(session: &Session<'_>) -> Result<(), Error> {
    for host in session.fleet.hosts.iter().filter(|it| it.selected) {
        for change in [Unfinished::ControlPlane, Unfinished::Programs] {
            if host.facts.receipt.unfinished.contains(&change)
                && session.api.wait_until_ready(Duration::ZERO).await.is_err()
            {
                let paths = Vec::new();
                session
                    .fleet
                    .agent(host.id)
                    .call(Checkpoint { change, paths })
                    .await?;
            }
        }
    }
    Ok(())
}
