//! Has control planes make backups, and fetches them.

use std::{collections::BTreeMap, io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use kbundle_bundles::Purpose;
use kbundle_manifests::{Check, inventory::Inventory};
use kbundle_planner::{
    Problem,
    diff::change::bundled_etcd,
    model::{DesiredState, HostId, Node, ObservedHost, Runtime, membership},
    plan::StepId,
    render::{artifacts, selinux},
};
use kbundle_protocol::{
    BackupPiece, DropBackup, LacksFile, ListBackups, MakeBackup, OpenPacks, ReadBackup, ReadFile,
    Secret, Unfinished, WritePack,
    backup::{BackupReason, NeededFiles, NewBackup, StoredBackup},
};

use super::context::ApplyContext;
use crate::{
    backup::Backup,
    fleet::Fleet,
    observe::static_pods,
    operator::Event,
    session::Session,
    transport::{Agent, pieces},
};

const TIME_LIMIT: Duration = Duration::from_secs(45 * 60);

/// The call for a backup of what the host itself knows. Without a reason, it is made to be fetched.
pub fn order(
    host: &ObservedHost,
    inventory: &Inventory,
    reason: Option<BackupReason>,
) -> MakeBackup {
    // A recovery must not depend on a file server.
    let directory = inventory
        .backups
        .directory
        .clone()
        .filter(|_| reason != Some(BackupReason::Recovery));
    MakeBackup {
        reason,
        directory,
        edits: None,
        patches: selinux::patches_in_use(host).map(str::to_owned),
        files: BTreeMap::new(),
        salvage: None,
    }
}

pub async fn make(fleet: &Fleet<'_>, host: HostId, order: MakeBackup) -> Result<NewBackup> {
    fleet.agent(host).send(order, &[], TIME_LIMIT).await
}

/// Adds the edits and the files of all control planes, so that a restore starts the components as any of them ran.
pub async fn complete(
    order: &mut MakeBackup,
    desired: &DesiredState<'_>,
    fleet: &Fleet<'_>,
    source: HostId,
) -> Result<(), Problem> {
    let mut edits = Vec::new();
    for node in &desired.nodes {
        let found = static_pods::edits(desired, node, fleet.agent(node.id())).await;
        edits.extend(found.map_err(|error| {
            Problem::new(
                Check::Manifests,
                error,
                "put that right, or leave the host out with --exclude",
            )
            .on(&node.name)
        })?);
    }
    order.edits = Some(edits);
    order.files = read_files(fleet, desired.inventory, source).await?;
    Ok(())
}

/// From `source`, and from the other control planes what only they use.
async fn read_files(
    fleet: &Fleet<'_>,
    inventory: &Inventory,
    source: HostId,
) -> Result<BTreeMap<String, Secret>, Problem> {
    let mut files = BTreeMap::new();
    for host in [source]
        .into_iter()
        .chain(membership::endpoints(&fleet.hosts))
    {
        let mut needed = NeededFiles::of(fleet.hosts[host].facts.kubernetes.components.values());
        while let Some(path) = needed.next_path() {
            let name = path.display().to_string();
            if files.contains_key(&name) {
                continue;
            }
            let text = fleet.agent(host).call(ReadFile { path }).await;
            let text = text.and_then(|text| text.with_context(|| format!("it has no {name}"))).map_err(|error| {
                let remedy = "a restore needs it: put it on that host, or leave the host out with --exclude";
                Problem::new(Check::Pki, error, remedy).on(fleet.hosts[host].name(inventory))
            })?;
            needed.follow(text.expose());
            files.insert(name, text);
        }
    }
    Ok(files)
}

/// Whether a backup can be made from its data, whatever state its etcd is in.
pub fn has_data(host: &ObservedHost) -> bool {
    let has_database = host
        .facts
        .etcd
        .as_ref()
        .is_some_and(|it| it.database_bytes.is_some());
    host.selected && host.has_joined() && has_database && !is_set_aside(host)
}

/// Whether a restore has begun to move its data away.
pub fn is_set_aside(host: &ObservedHost) -> bool {
    host.facts.receipt.unfinished.contains(&Unfinished::Rejoin)
}

/// A backup of the host's own data, which needs no quorum.
pub async fn salvage(
    fleet: &Fleet<'_>,
    inventory: &Inventory,
    host: &ObservedHost,
    reason: Option<BackupReason>,
) -> Result<NewBackup> {
    let runtime = Runtime::of(&host.config, &host.facts)
        .ok()
        .context("its runtime cannot be used")?;
    let salvage = Some(runtime.containerd());
    make(
        fleet,
        host.id,
        MakeBackup {
            salvage,
            ..order(host, inventory, reason)
        },
    )
    .await
}

/// [`salvage`] on each control plane that has data. The one with the latest comes first, and failures last.
pub async fn salvage_all(
    fleet: &Fleet<'_>,
    inventory: &Inventory,
    reason: impl Fn(HostId) -> Option<BackupReason>,
) -> Vec<(HostId, Result<NewBackup>)> {
    let one = async |host: &ObservedHost| {
        let made = salvage(fleet, inventory, host, reason(host.id)).await;
        (
            host.id,
            made.with_context(|| format!("backing up {}", host.name(inventory))),
        )
    };
    let mut all = join_all(fleet.hosts.iter().filter(|host| has_data(host)).map(one)).await;
    all.sort_by_key(|(_, made)| std::cmp::Reverse(made.as_ref().ok().map(|it| it.revision)));
    all
}

pub async fn download(agent: &Agent, path: &Path, mut output: impl Write) -> Result<()> {
    let ask = |offset, length| {
        agent.send(
            ReadBackup {
                path: path.to_owned(),
                offset,
                length,
            },
            &[],
            pieces::TIME_LIMIT,
        )
    };
    let write = |_, piece: BackupPiece| {
        Ok(output.write_all(&BASE64_STANDARD.decode(piece.base64.expose())?)?)
    };
    let fetch = async {
        pieces::transfer(
            0..ask(0, 0).await?.size,
            |offset| Ok(ask(offset, pieces::SIZE)),
            write,
        )
        .await
    };
    fetch.await.context("fetching the backup")
}

/// Into a temporary file without a name.
pub async fn fetch(agent: &Agent, path: &Path) -> Result<Backup> {
    let file = tempfile::tempfile().context("making a temporary file")?;
    download(agent, path, &file).await?;
    // On a thread of its own, so that heartbeats go on.
    let read = tokio::task::spawn_blocking(|| Backup::read(file)).await?;
    read.with_context(|| format!("{} cannot be restored", path.display()))
}

/// Uploads etcd's snapshot as a pack, so that a cut transfer resumes.
pub async fn upload(
    run: &ApplyContext<'_>,
    step: StepId,
    node: &Node<'_>,
    backup: &Backup,
) -> Result<()> {
    let (agent, pack) = (run.agent(node), backup.snapshot);
    let held = agent.call(OpenPacks { packs: vec![pack] }).await?;
    let send = |offset| {
        let piece = backup
            .snapshot_piece(offset, pieces::SIZE)
            .context("reading the backup")?;
        Ok(agent.send_sealed(WritePack { pack, offset }, &piece, pieces::TIME_LIMIT))
    };
    let show = |bytes, ()| {
        run.operator.show(Event::Sent {
            step,
            bytes,
            total: pack.size,
        });
        Ok(())
    };
    pieces::transfer(held.first().copied().unwrap_or(0)..pack.size, send, show).await
}

/// The backups that a host keeps as this node, in `directory` or else in its store, oldest first.
pub async fn list(
    fleet: &Fleet<'_>,
    inventory: &Inventory,
    host: &ObservedHost,
    directory: Option<&Path>,
) -> Result<Vec<StoredBackup>> {
    let named = inventory.cluster.name.as_ref().map(|it| it.as_str());
    let call = ListBackups {
        directory: directory.map(Path::to_owned),
        cluster: named
            .or(membership::cluster_name(&fleet.hosts))
            .unwrap_or(kbundle_protocol::DEFAULT_CLUSTER_NAME)
            .to_owned(),
        node: host.name(inventory),
    };
    // The directory may be on a server that is down.
    fleet
        .agent(host.id)
        .send(call, &[], Duration::from_secs(15))
        .await
}

async fn keep(run: &ApplyContext<'_>, node: &Node<'_>, reason: BackupReason) -> Result<()> {
    let made = make(
        run.fleet,
        node.id(),
        order(node.host, run.desired.inventory, Some(reason)),
    )
    .await?;
    run.operator.show(Event::Note(&format!(
        "{}: its backup is {}",
        node.name,
        made.path.display()
    )));
    Ok(())
}

pub async fn before_upgrade(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    keep(
        run,
        node,
        BackupReason::BeforeUpgrade(run.desired.lock.kubernetes.to_string()),
    )
    .await
}

pub async fn regular(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    keep(run, node, BackupReason::Regular).await
}

/// Fails if etcd's image in the host's store cannot make data of a snapshot. It comes before any data is moved.
pub async fn check_restorer(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let Some(image) = artifacts::image(run.desired, node, Purpose::Etcd) else {
        return Ok(());
    };
    let lacks = |name: &str| {
        let layers = image.layers.iter().map(|it| it.plain.digest).collect();
        run.agent(node).call(LacksFile {
            layers,
            name: name.to_owned(),
        })
    };
    // etcdctl could restore until 3.6.
    let is_recent = bundled_etcd(run.desired).is_some_and(|it| it.minor >= 6);
    ensure!(
        !(lacks("etcdutl").await? && (is_recent || lacks("etcdctl").await?)),
        "{} has no etcdutl, so it cannot restore a snapshot: use a bundle with a later `etcd` under [kubernetes]",
        image.name()
    );
    Ok(())
}

/// Removes the backups that were made to be fetched.
pub async fn drop_fetched(session: &Session<'_>) {
    let drop = async |host: &ObservedHost| {
        if let Err(error) = session
            .fleet
            .agent(host.id)
            .send(DropBackup {}, &[], Duration::from_secs(15))
            .await
        {
            let name = host.name(session.access.inventory);
            session.access.operator.show(Event::Warning(&format!(
                "{name}: a copy of the backup may stay until the next: {error:#}"
            )));
        }
    };
    join_all(
        session
            .fleet
            .hosts
            .iter()
            .filter(|it| has_data(it))
            .map(drop),
    )
    .await;
}
