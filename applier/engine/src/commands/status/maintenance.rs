//! What the control planes do by themselves: their newest backups, and the jobs that they cannot get done.

use std::{path::PathBuf, time::Duration};

use kbundle_manifests::Check;
use kbundle_planner::{Problem, model::HostHealth, text};
use kbundle_protocol::Job;
use serde::Serialize;

use crate::{clock, kube::api::Api, observe::floating_ip, session::Session, steps::backup};

/// For a backup to be written, however short the interval.
const LEEWAY: Duration = Duration::from_secs(10 * 60);

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct NewestBackup {
    pub path: PathBuf,
    /// RFC 3339.
    pub created: String,
    /// By the host's clock.
    pub age_seconds: u64,
}

/// A control plane's newest backup, and what is wrong with its service.
pub async fn examine(
    session: &Session<'_>,
    health: &HostHealth<'_>,
) -> (Option<NewestBackup>, Vec<Problem>) {
    let setback = |(job, cause): &(Job, String)| {
        let (check, words, remedy) = match job {
            Job::Renewal => (
                Check::Renewal,
                "renew its certificates",
                "put that right, or run `kbundle certs --renew`",
            ),
            Job::Backup => (
                Check::Backup,
                "back up",
                "put that right, or change [backup] in the inventory; it tries again within five minutes",
            ),
            Job::Defragmentation => (
                Check::Etcd,
                "defragment etcd",
                "put that right; it tries again within five minutes",
            ),
        };
        Problem::new(check, format!("it cannot {words}: {cause}"), remedy)
    };
    let (mut problems, mut newest) = (
        Vec::from_iter(health.vitals.failed_jobs.iter().map(setback)),
        None,
    );
    if health.host.selected && health.is_control_plane() && health.host.has_joined() {
        let inventory = session.access.inventory;
        match backup::list(
            session.fleet,
            inventory,
            health.host,
            inventory.backups.directory.as_deref(),
        )
        .await
        {
            Ok(mut kept) => {
                newest = kept.pop().map(|it| NewestBackup {
                    created: text::timestamp(it.name.time),
                    age_seconds: clock::now_ahead_by(health.host.clock.1)
                        .duration_since(it.name.time)
                        .unwrap_or_default()
                        .as_secs(),
                    path: it.path,
                });
            }
            Err(error) => problems.push(Problem::new(
                Check::Backup,
                error.context("its backups cannot be listed"),
                "check `directory` under [backup], and its mount",
            )),
        }
    }
    let policy = &session.access.inventory.backups;
    let overdue = |it: &&NewestBackup| {
        policy.keep > 0 && it.age_seconds > 2 * policy.interval.as_secs() + LEEWAY.as_secs()
    };
    if let Some(old) = newest
        .as_ref()
        .filter(overdue)
        .filter(|_| problems.is_empty())
    {
        let cause = format!("its newest backup is from {}", old.created);
        problems.push(Problem::new(
            Check::Backup,
            cause,
            "unless it has just booted, see `journalctl -u kbundle-maintenance` there",
        ));
    }
    (
        newest,
        problems.into_iter().map(|it| it.on(&health.name)).collect(),
    )
}

/// One that no control plane has been given yet is a matter of drift.
pub async fn floating_ip(session: &Session<'_>, api: &Api<'_>) -> Option<Problem> {
    let ip = session
        .fleet
        .hosts
        .iter()
        .find_map(|it| it.facts.floating_ip)?;
    let served = floating_ip::await_api(session.fleet, api, ip, Duration::from_secs(5)).await;
    Some(Problem::new(
        Check::FloatingIp,
        served.err()?,
        floating_ip::SEE,
    ))
}
