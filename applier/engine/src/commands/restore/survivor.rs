//! `restore --from-host`: finds the backup that has all that a control plane has.
//!
//! The member's data is saved as its newest backup before anything changes. So a run that is cut off leaves it for the next.

use std::path::PathBuf;

use anyhow::Result;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::cluster::check_confirmation,
    model::{HostId, ObservedHost, membership},
};
use kbundle_protocol::backup::{BackupReason, NewBackup, StoredBackup};

use crate::{
    backup::{Age, Backup, Origin},
    fleet::Access,
    kube::{self, UNFINISHED_RESTORE},
    operator::{Error, Event},
    selection::is_called,
    session::{Session, with_hosts},
    steps::backup as steps,
};

/// `name` is a control plane's name or address. After a dry run, no file stays on it.
pub async fn from_host(
    access: &Access<'_>,
    name: &str,
    confirmed: Option<&str>,
    dry_run: bool,
) -> Result<Backup, Error> {
    with_hosts(access, true, async |session| {
        let cluster = membership::cluster_name(&session.fleet.hosts);
        session.refuse(cluster.and_then(|it| check_confirmation(confirmed, it)))?;
        let found = session.guard(find(session, name, dry_run)).await;
        steps::drop_fetched(session).await;
        found
    })
    .await
}

async fn find(session: &Session<'_>, name: &str, dry_run: bool) -> Result<Backup, Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let is_named =
        |host: &&ObservedHost| is_called(name, &host.config, Some(&host.name(inventory)));
    let Some(host) = fleet
        .hosts
        .iter()
        .filter(|it| it.selected && it.is_control_plane())
        .find(is_named)
    else {
        let cause = format!("no control plane that answered is called {name}");
        return Err(session.blocked(vec![Problem::new(
            Check::UnknownNode,
            cause,
            "name one of the inventory's, and bring it up",
        )]));
    };
    let (path, revision) = if session.api.serves().await {
        (begun_with(session).await?, None)
    } else if steps::has_data(host) {
        let (path, revision) = salvage(session, host, dry_run).await?;
        (path, Some(revision))
    } else {
        (newest(session, host).await?.path, None)
    };
    let mut backup = steps::fetch(fleet.agent(host.id), &path).await?;
    let is_noted = host.facts.receipt.last_snapshot == Some(backup.snapshot.digest);
    let age = match revision {
        Some(revision) => Age::Fresh(revision),
        None if steps::is_set_aside(host) && is_noted => Age::Last,
        None => Age::Past,
    };
    backup.origin = Some(Origin {
        host: host.name(inventory),
        path,
        age,
    });
    Ok(backup)
}

/// The backup that an unfinished restore took. Any other cluster that serves would lose what is written while this runs.
async fn begun_with(session: &Session<'_>) -> Result<PathBuf, Error> {
    let path = kube::entry(&session.api, &kube::config_map(UNFINISHED_RESTORE), "path").await?;
    let remedy = "replace a lost control plane with `kbundle remove` and `kbundle apply`; to go back in time, restore a backup's file";
    let problem = || {
        Problem::new(
            Check::Restore,
            "the cluster serves, so it needs no rebuilding",
            remedy,
        )
        .into()
    };
    path.filter(|it| !it.is_empty())
        .map(PathBuf::from)
        .ok_or_else(problem)
}

async fn salvage(
    session: &Session<'_>,
    host: &ObservedHost,
    dry_run: bool,
) -> Result<(PathBuf, u64), Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let name = host.name(inventory);
    session
        .access
        .operator
        .show(Event::Note(&format!("Saving the data of {name}")));
    let mut all = steps::salvage_all(fleet, inventory, |id| {
        (id == host.id && !dry_run).then_some(BackupReason::Recovery)
    })
    .await;
    let own = all.extract_if(.., |(id, _)| *id == host.id).next();
    let own = own.ok_or_else(|| session.no_cluster())?.1.map_err(|error| {
        let remedy = "name another control plane; or, if its data is damaged, move etcd's `member` directory away, and its newest backup is taken";
        Problem::new(Check::EtcdData, error, remedy).on(&name)
    })?;
    refuse_later(session, all, own.revision, &name)?;
    Ok((own.path, own.revision))
}

/// Stops unless the data of all these hosts is known to be no later than `revision`, which is that of `chosen`.
fn refuse_later(
    session: &Session,
    others: Vec<(HostId, Result<NewBackup>)>,
    revision: u64,
    chosen: &str,
) -> Result<(), Error> {
    for (other, made) in others {
        let other = session.fleet.hosts[other].name(session.access.inventory);
        let made = made.map_err(|error| {
            let remedy = "put that right; or, to do without its data, turn it off and leave it out with --exclude";
            Problem::new(Check::EtcdData, error.context("it may have later data"), remedy).on(&other)
        })?;
        if made.revision > revision {
            return Err(later_data(&other, chosen));
        }
    }
    Ok(())
}

fn later_data(other: &str, name: &str) -> Error {
    let remedy =
        format!("pass --from-host {other}; or turn that host off, and leave it out with --exclude");
    Problem::new(
        Check::EtcdData,
        format!("{other} has later data than {name}"),
        remedy,
    )
    .into()
}

async fn newest(session: &Session<'_>, host: &ObservedHost) -> Result<StoredBackup, Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let name = host.name(inventory);
    // A restore that was cut off has left the data that it began with in the store.
    let has_begun = fleet.hosts.iter().any(steps::is_set_aside);
    let recoveries = async |host| {
        let mut all = steps::list(fleet, inventory, host, None).await?;
        all.retain(|it| has_begun && it.name.reason == BackupReason::Recovery);
        anyhow::Ok(all)
    };
    let mut candidates = recoveries(host).await?;
    match steps::list(
        fleet,
        inventory,
        host,
        inventory.backups.directory.as_deref(),
    )
    .await
    {
        Ok(mut kept) => candidates.extend(kept.pop()),
        Err(_) if !candidates.is_empty() => {}
        Err(error) => {
            return Err(error
                .context(format!("listing the backups of {name}"))
                .into());
        }
    }
    let Some(kept) = candidates.into_iter().max_by_key(|it| it.name.revision) else {
        let remedy = "name another control plane, or restore a backup's file";
        return Err(Problem::new(
            Check::Backup,
            "it has neither etcd's data nor a backup",
            remedy,
        )
        .on(&name)
        .into());
    };
    let (revision, chosen) = (kept.name.revision, format!("the backups of {name}"));
    refuse_later(
        session,
        steps::salvage_all(fleet, inventory, |_| None).await,
        revision,
        &chosen,
    )?;
    for other in fleet
        .hosts
        .iter()
        .filter(|it| it.selected && steps::is_set_aside(it))
    {
        if recoveries(other)
            .await?
            .iter()
            .any(|it| it.name.revision > revision)
        {
            return Err(later_data(&other.name(inventory), &chosen));
        }
    }
    session.access.operator.show(Event::Note(&format!(
        "Taking {} from {name}",
        kept.path.display()
    )));
    Ok(kept)
}
