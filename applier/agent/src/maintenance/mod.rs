//! A control plane's service, which looks after the cluster while nobody else does.

mod backups;
mod defragmentation;
mod floating_ip;
mod lease;
mod renewal;

use std::{
    fs::{self, File},
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use kbundle_protocol::{CERTIFICATE_LIFE, Job, MAINTAINER, Maintenance, paths};

use crate::{
    host::{files, lock},
    kube::control_plane::ControlPlane,
    store::Store,
};

/// systemd empties it when the service stops.
const SETBACKS: &str = "/run/kbundle-maintenance";
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// A job that waits for longer is reported.
const PATIENCE: Duration = Duration::from_secs(15 * 60);

/// How an attempt at a job went, unless it failed.
enum Outcome {
    /// It is done, or is not due.
    Settled,
    WaitsFor(&'static str),
}

fn settings() -> Result<Option<Maintenance>> {
    files::read_versioned(Path::new(paths::MAINTENANCE))
}

pub fn floating_ip() -> Option<IpAddr> {
    settings().ok()??.floating_ip
}

/// How long new certificates last.
pub fn certificate_life() -> Duration {
    settings().ok().flatten().map_or(CERTIFICATE_LIFE, |it| {
        Duration::from_secs(it.certificate_life)
    })
}

fn setback_file(job: Job) -> PathBuf {
    Path::new(SETBACKS).join(job.to_string())
}

pub fn failed_jobs() -> Vec<(Job, String)> {
    let read = |job| Some((job, fs::read_to_string(setback_file(job)).ok()?));
    [Job::Renewal, Job::Backup, Job::Defragmentation]
        .into_iter()
        .filter_map(read)
        .collect()
}

/// `None` while a run has it.
fn host_lock() -> Result<Option<File>> {
    Ok(lock::take(MAINTAINER)?.ok())
}

pub fn run(store: &Store) -> Result<()> {
    let settings =
        &settings()?.context("the host has no settings for this: run `kbundle apply`")?;
    let (mut renewal_turn, mut defragmentation_turn) = (lease::turn(), lease::turn());
    // Each has a thread, since a directory on NFS may hang and a renewal waits.
    thread::scope(|scope| {
        if let Some(ip) = settings.floating_ip {
            scope.spawn(move || floating_ip::run(ip));
        }
        scope.spawn(|| {
            let pause = Duration::from_secs(settings.backups.interval) / 10;
            // Not at once: the run that starts the service, or the boot, has better use for the disk.
            thread::sleep(pause.min(LONGEST_PAUSE));
            repeat(Job::Backup, pause, &mut |host| {
                backups::attempt(store, settings, host)
            })
        });
        scope.spawn(|| {
            thread::sleep(LONGEST_PAUSE);
            repeat(Job::Defragmentation, LONGEST_PAUSE, &mut |host| {
                defragmentation::attempt(host, &mut defragmentation_turn)
            })
        });
        let pause = Duration::from_secs(settings.certificate_life) / 100;
        repeat(Job::Renewal, pause, &mut |host| {
            renewal::attempt(settings, host, &mut renewal_turn)
        })
    })
}

/// Makes attempts for ever, and keeps what stands in their way where `status` finds it.
fn repeat(
    job: Job,
    pause: Duration,
    attempt: &mut dyn FnMut(&ControlPlane) -> Result<Outcome>,
) -> ! {
    let pause = pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    let (mut reported, mut settled) = (None, Instant::now());
    loop {
        // A host that is joining, or is being restored, is the operator's business.
        let outcome = ControlPlane::find().map_or(Ok(Outcome::Settled), |host| attempt(&host));
        let (setback, pause) = match outcome {
            Ok(Outcome::Settled) => {
                settled = Instant::now();
                (None, pause)
            }
            Ok(Outcome::WaitsFor(what)) if settled.elapsed() > PATIENCE => {
                (Some(format!("it waits for {what}")), pause)
            }
            Ok(Outcome::WaitsFor(_)) => (reported.clone(), SHORTEST_PAUSE),
            Err(error) => (Some(format!("{error:#}")), 5 * pause),
        };
        if setback != reported {
            eprintln!("{job}: {}", setback.as_deref().unwrap_or("it works again"));
            let noted = match &setback {
                Some(text) => files::write(&setback_file(job), text.as_bytes(), 0o600),
                None => files::remove(&setback_file(job)),
            };
            // Otherwise the next attempt notes it.
            if noted.is_ok() {
                reported = setback;
            }
        }
        thread::sleep(pause);
    }
}
