//! `backup`: etcd's data and the cluster's keys, from a healthy control plane or else from the one with the latest data.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, Digest, Hasher};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::disk,
    kube::ClusterState,
    model::{DesiredState, HostId, Intent, data_dirs, membership},
};
use kbundle_protocol::backup::{NewBackup, stamp};
use serde::Serialize;

use crate::{
    backup::encryption,
    bundle_source::BundleSource,
    fleet::Access,
    kube::quorum,
    operator::{Error, Event},
    session::{Session, with_hosts},
    steps::backup as steps,
};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub path: PathBuf,
    pub cluster: String,
    /// The control plane that it came from.
    pub host: String,
    pub created: String,
    pub bundle: Digest,
    pub snapshot: Blob,
    pub files: Vec<PathBuf>,
    pub encrypted: bool,
    /// False if the API did not serve, so that a control plane that was not reached may have later data.
    pub quorum: bool,
}

/// Saves the cluster's data and keys at `path`, or under a dated name if that is a directory.
/// The file gets its name only once all of it has been read back and checked.
pub async fn backup(access: &Access<'_>, path: &Path) -> Result<Summary, Error> {
    let encryptor = encryption::encryptor(&access.inventory.backups.recipients)
        .map_err(|error| Error::Misuse(format!("{error:#}")))?;
    let (encrypted, is_dated) = (encryptor.is_some(), path.is_dir());
    let writing = || format!("writing {}", path.display());
    let absolute = std::path::absolute(path).with_context(writing)?;
    let directory = absolute.parent().filter(|_| !is_dated).unwrap_or(&absolute);
    let file = tempfile::Builder::new()
        .prefix(".kbundle-backup-")
        .tempfile_in(directory)
        .with_context(writing)?;

    let mut output = Hasher::new(file.as_file());
    let (host, made, quorum) = with_hosts(access, true, async |session| match encryptor {
        None => fetch(session, &mut output).await,
        Some(encryptor) => {
            let mut sealed = encryptor.wrap_output(&mut output).with_context(writing)?;
            let fetched = fetch(session, &mut sealed).await?;
            sealed.finish().with_context(writing)?;
            Ok(fetched)
        }
    })
    .await?;
    let (
        written,
        NewBackup {
            saved,
            snapshot,
            files,
            ..
        },
    ) = (output.finish().0, made);

    let finish = || {
        file.as_file().sync_all()?;
        ensure!(
            Blob::of_reader(file.reopen()?)? == written,
            "it reads back otherwise than it was written"
        );
        let mut path = path.to_owned();
        if is_dated {
            let (time, ending) = (
                stamp(std::time::SystemTime::now()),
                if encrypted { ".age" } else { "" },
            );
            path.push(format!(
                "{}_{time}.backup{ending}",
                saved.cluster.replace('/', "-")
            ));
            ensure!(!path.exists(), "{} exists", path.display());
        }
        file.persist(&path)?;
        File::open(directory)?.sync_all()?;
        anyhow::Ok(path)
    };
    Ok(Summary {
        path: finish().with_context(writing)?,
        cluster: saved.cluster,
        host,
        created: saved.created,
        bundle: saved.bundle,
        snapshot,
        files,
        encrypted,
        quorum,
    })
}

/// Returns the control plane's name, and whether there was a quorum.
async fn fetch(
    session: &Session<'_>,
    output: impl Write,
) -> Result<(String, NewBackup, bool), Error> {
    let fetched = session.guard(async {
        let quorum = has_quorum(session).await;
        let (host, made) = match quorum {
            true => from_quorum(session).await?,
            false => from_survivors(session).await?,
        };
        let mut output = Hasher::new(output);
        steps::download(session.fleet.agent(host), &made.path, &mut output).await?;
        if output.finish().0 != made.file {
            return Err(Error::from(anyhow::anyhow!(
                "the backup arrived damaged: run this again"
            )));
        }
        Ok((
            session.fleet.hosts[host].name(session.access.inventory),
            made,
            quorum,
        ))
    });
    let fetched = fetched.await;
    steps::drop_fetched(session).await;
    fetched
}

/// Whether the API serves. Also true if no host has etcd's data, since the usual way then gives the better error.
async fn has_quorum(session: &Session<'_>) -> bool {
    !session.fleet.hosts.iter().any(steps::has_data) || session.api.serves().await
}

async fn from_quorum(session: &Session<'_>) -> Result<(HostId, NewBackup), Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let cluster = session.cluster().await?;
    let (host, bundle) = choose(session, &cluster).await?;
    session.access.operator.show(Event::Note(&format!(
        "Saving etcd's snapshot on {}",
        fleet.hosts[host].name(inventory)
    )));
    let mut order = steps::order(&fleet.hosts[host], inventory, None);
    if let Some(stored) = BundleSource::stored(fleet, bundle).await? {
        let desired = DesiredState::new(
            &stored.lock,
            inventory,
            None,
            &fleet.hosts,
            Some(&cluster),
            Intent::Inspect,
        );
        check_room(&desired, host)?;
        steps::complete(&mut order, &desired, fleet, host).await?;
    }
    Ok((host, steps::make(fleet, host, order).await?))
}

async fn from_survivors(session: &Session<'_>) -> Result<(HostId, NewBackup), Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    session.refuse([])?;
    let mut all = steps::salvage_all(fleet, inventory, |_| None)
        .await
        .into_iter();
    let (host, made) = all.next().ok_or_else(|| session.no_cluster())?;
    let made = made?;
    let warn = |text: String| session.access.operator.show(Event::Warning(&text));
    all.filter_map(|(_, made)| made.err())
        .for_each(|error| warn(format!("{error:#}")));
    for silent in fleet.unreachable() {
        warn(format!(
            "{} did not answer, and may have later data",
            silent.hosts.join(", ")
        ));
    }
    warn(format!(
        "the API does not serve, so this is the data that {} has, the latest of those that could be read",
        fleet.hosts[host].name(inventory)
    ));
    Ok((host, made))
}

/// Chooses a healthy member and its bundle. One that is cut off from the quorum would give old data without complaint.
async fn choose(session: &Session<'_>, cluster: &ClusterState) -> Result<(HostId, Digest), Error> {
    if cluster.etcd.is_none() {
        let cause = "the cluster's etcd does not run on its control planes";
        return Err(Problem::new(
            Check::ExternalEtcd,
            cause,
            "back that etcd up with its own tools",
        )
        .into());
    }
    let voters = quorum::voters(&session.api).await?;
    let mut other = None;
    for host in membership::endpoints(&session.fleet.hosts) {
        let observed = &session.fleet.hosts[host];
        let mut ips = observed
            .facts
            .addresses
            .iter()
            .map(|own| own.address.addr());
        let healthy = ips.find(|&ip| {
            voters
                .iter()
                .any(|voter| voter.healthy && voter.member.is_at(ip))
        });
        let (true, Some(_), Some(bundle)) =
            (observed.selected, healthy, observed.facts.receipt.bundle)
        else {
            continue;
        };
        let source = (host, bundle);
        // Half-way through an upgrade, only some run the bundle that fits the cluster's configuration.
        let stored = BundleSource::stored(session.fleet, bundle).await?;
        if stored.is_some_and(|it| {
            cluster.config["kubernetesVersion"] == format!("v{}", it.lock.kubernetes)
        }) {
            return Ok(source);
        }
        other.get_or_insert(source);
    }
    let cause = "no control plane that kbundle manages has a healthy etcd member";
    other.ok_or_else(|| {
        session.blocked(vec![Problem::new(
            Check::Etcd,
            cause,
            "bring one up, or adopt one; if its receipt was lost, run `kbundle apply` first",
        )])
    })
}

/// Fails unless the host has room for the snapshot, which lies there until it has been fetched.
fn check_room(desired: &DesiredState, host: HostId) -> Result<(), Error> {
    let Some(node) = desired
        .nodes
        .iter()
        .find(|node| node.id() == host && !node.waives(Check::Disk))
    else {
        return Ok(());
    };
    let store = node
        .facts()
        .directories
        .iter()
        .find(|it| it.path == data_dirs::store_directory(node.config()));
    let bytes = node
        .facts()
        .etcd
        .as_ref()
        .and_then(|data| data.database_bytes);
    match disk::shortages(node, store.zip(bytes), true).pop() {
        Some(mut problem) => {
            problem.remedy += "; or take another control plane with --exclude, or add \"disk\" to this one's skip-checks";
            Err(problem.on(&node.name).into())
        }
        None => Ok(()),
    }
}
