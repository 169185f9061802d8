//! `backup`: etcd's data and the cluster's keys, from one healthy control plane.

mod archive;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Seek,
    net::SocketAddr,
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use archive::{PKI, Saved, Writer};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::{Blob, Digest};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::disk,
    kube::{ClusterState, ETCD_PORT},
    model::{DesiredState, HostId, Intent, data_dirs, identity, membership},
    text,
};
use kbundle_protocol::{
    DropSnapshot, ReadFile, ReadSnapshot, SaveSnapshot, Secret, SnapshotPiece, StaticPod,
    host_path, paths,
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    bundle_source::BundleSource,
    fleet::Access,
    kube::{self, quorum},
    observe::static_pods,
    operator::{Error, Event},
    session::{Session, with_hosts},
    transport::{Agent, pieces},
};

pub use archive::Backup;

/// Always the same, so that the next backup replaces one that a killed run left.
const NAME: &str = "backup.db";

const SNAPSHOT_TIME: Duration = Duration::from_secs(35 * 60);

#[derive(Debug, Serialize)]
pub struct Summary {
    pub path: PathBuf,
    pub cluster: String,
    /// The control plane that it came from.
    pub host: String,
    pub created: String,
    pub bundle: Digest,
    pub snapshot: Blob,
    pub files: Vec<String>,
}

/// A control plane to back up from.
struct Source {
    host: HostId,
    etcd: SocketAddr,
    bundle: Digest,
}

/// Saves the cluster's data and keys. `path` gets the file only once all of it has been read back and checked.
pub async fn backup(access: &Access<'_>, path: &Path) -> Result<Summary, Error> {
    let writing = || format!("writing {}", path.display());
    let absolute = std::path::absolute(path).with_context(writing)?;
    let directory = absolute.parent().unwrap_or(&absolute);
    let mut file = tempfile::Builder::new()
        .prefix(".kbundle-backup-")
        .tempfile_in(directory)
        .with_context(writing)?;
    let (host, files) = with_hosts(access, true, async |session| {
        fetch(session, file.as_file()).await
    })
    .await?;

    let finish = || {
        file.as_file().sync_all()?;
        file.rewind()?;
        let backup = Backup::read(file.as_file().try_clone()?).context("reading it back")?;
        file.persist(&absolute)?;
        File::open(directory)?.sync_all()?;
        anyhow::Ok(backup)
    };
    let Backup {
        saved, snapshot, ..
    } = finish().with_context(writing)?;
    Ok(Summary {
        path: path.to_owned(),
        cluster: saved.cluster,
        host,
        created: saved.created,
        bundle: saved.bundle,
        snapshot,
        files,
    })
}

/// Returns the control plane's name and the files' paths.
async fn fetch(session: &Session<'_>, output: &File) -> Result<(String, Vec<String>), Error> {
    let cluster = session.cluster().await?;
    let source = session.guard(choose(session, &cluster)).await?;
    let agent = session.fleet.agent(source.host);
    let name = session.fleet.hosts[source.host].name(session.access.inventory);
    session
        .access
        .operator
        .show(Event::Note(&format!("Saving etcd's snapshot on {name}")));
    let fetched = session
        .guard(async {
            let stored = BundleSource::stored(session.fleet, source.bundle).await?;
            let desired = stored.as_ref().map(|it| {
                DesiredState::new(
                    &it.lock,
                    session.access.inventory,
                    None,
                    &session.fleet.hosts,
                    Some(&cluster),
                    Intent::Inspect,
                )
            });
            let mut saved = describe(session, &cluster, source.bundle).await?;
            if let Some(desired) = &desired {
                check_room(desired, source.host)?;
                // A restore must start the components as they run, whoever has set them so.
                for node in &desired.nodes {
                    for edit in
                        static_pods::edits(desired, node, session.fleet.agent(node.id())).await?
                    {
                        edit.fold_into(&mut saved.cluster_configuration);
                    }
                }
            }
            let files = read_files(session, source.host).await?;
            agent
                .send(
                    SaveSnapshot {
                        address: source.etcd,
                        name: NAME.to_owned(),
                    },
                    &[],
                    SNAPSHOT_TIME,
                )
                .await?;
            download(agent, output, &saved, &files)
                .await
                .context("fetching the snapshot")?;
            Ok::<_, Error>(files.into_keys().collect())
        })
        .await;
    let dropped = agent
        .send(
            DropSnapshot {
                name: NAME.to_owned(),
            },
            &[],
            Duration::from_secs(15),
        )
        .await;
    if let Err(error) = dropped {
        let warning =
            format!("{name}: its copy of the snapshot stays until the next backup: {error:#}");
        session.access.operator.show(Event::Warning(&warning));
    }
    Ok((name, fetched?))
}

/// A member that is cut off from the quorum would give old data without complaint.
async fn choose(session: &Session<'_>, cluster: &ClusterState) -> Result<Source, Error> {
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
        let (true, Some(ip), Some(bundle)) =
            (observed.selected, healthy, observed.facts.receipt.bundle)
        else {
            continue;
        };
        let source = Source {
            host,
            etcd: SocketAddr::new(ip, ETCD_PORT),
            bundle,
        };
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

async fn describe(session: &Session<'_>, cluster: &ClusterState, bundle: Digest) -> Result<Saved> {
    let kubelet = &kube::entry(&session.api, &kube::config_map("kubelet-config"), "kubelet")
        .await?
        .context("the cluster holds no configuration for kubelets")?;
    Ok(Saved {
        cluster: cluster.config["clusterName"]
            .as_str()
            .unwrap_or("kubernetes")
            .to_owned(),
        cluster_id: identity::cluster_id(&session.fleet.hosts),
        created: text::timestamp(SystemTime::now()),
        bundle,
        server: cluster.server.clone(),
        record: cluster.record.clone(),
        cluster_configuration: cluster.config.clone(),
        kubelet_configuration: yaml_serde::from_str(kubelet)
            .context("reading the kubelets' configuration")?,
    })
}

/// The snapshot lies on the host until it has been fetched.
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

/// Whether a flag names a file that its component reads.
fn is_input(flag: &str) -> bool {
    let is_named_so = ["file", "config", "key", "certificate", "authority"]
        .iter()
        .any(|ending| flag.ends_with(ending));
    is_named_so && flag != "log-file"
}

/// The host's files that a component mounts one by one or names in a flag, but for those that kubeadm makes.
pub fn used_files(pod: &StaticPod) -> BTreeSet<PathBuf> {
    let values = pod
        .flags
        .iter()
        .filter(|flag| is_input(&flag.name))
        .flat_map(|flag| flag.value.split([',', ':']));
    let named = values.filter_map(|inside| host_path(&pod.mounts, inside.as_ref()));
    let mounted = pod
        .mounts
        .iter()
        .filter(|it| it.path_type == "File")
        .map(|it| it.host_path.clone());
    named
        .chain(mounted)
        .filter(|path| !is_kubeadms(path))
        .collect()
}

fn is_kubeadms(path: &Path) -> bool {
    paths::pki_files()
        .chain(paths::kubeconfigs())
        .any(|own| Path::new(&own) == path)
}

/// The host's files that a component's configuration file names, such as an admission plugin's kubeconfig.
pub fn files_named_in(pod: &StaticPod, path: &Path, text: &str) -> Vec<PathBuf> {
    const KEYS: [&str; 6] = [
        "path",
        "kubeConfigFile",
        "certificate-authority",
        "client-certificate",
        "client-key",
        "tokenFile",
    ];
    let (mut found, mut pending) = (
        Vec::new(),
        Vec::from_iter(yaml_serde::from_str::<Value>(text)),
    );
    while let Some(value) = pending.pop() {
        let names = KEYS
            .iter()
            .filter_map(|&key| value[key].as_str())
            .filter(|it| !it.is_empty())
            .map(Path::new);
        found.extend(names.filter_map(|name| {
            match name.is_absolute() {
                true => host_path(&pod.mounts, name),
                false => Some(path.with_file_name(name))
                    .filter(|_| !name.components().any(|it| it == Component::ParentDir)),
            }
        }));
        match value {
            Value::Array(list) => pending.extend(list),
            Value::Object(fields) => pending.extend(fields.into_values()),
            _ => {}
        }
    }
    found.retain(|path| !is_kubeadms(path));
    found
}

/// From `source`, and from the other control planes what only they use.
async fn read_files(
    session: &Session<'_>,
    source: HostId,
) -> Result<BTreeMap<String, Secret>, Problem> {
    let (fleet, mut files) = (session.fleet, BTreeMap::new());
    for host in [source]
        .into_iter()
        .chain(membership::endpoints(&fleet.hosts))
    {
        let pods = fleet.hosts[host].facts.kubernetes.components.values();
        let used = pods.flat_map(|pod| {
            used_files(pod)
                .into_iter()
                .map(move |path| (path, Some(pod)))
        });
        let mut pending = Vec::from_iter(used.chain(PKI.map(|path| (path.into(), None))));
        while let Some((path, user)) = pending.pop() {
            let name = path.display().to_string();
            if files.contains_key(&name) {
                continue;
            }
            let text = fleet
                .agent(host)
                .call(ReadFile { path: path.clone() })
                .await;
            let text = text.and_then(|text| text.with_context(|| format!("it has no {name}"))).map_err(|error| {
                let remedy = "a restore needs it: put it on that host, or leave the host out with --exclude";
                Problem::new(Check::Pki, error, remedy).on(fleet.hosts[host].name(session.access.inventory))
            })?;
            let named = user
                .into_iter()
                .flat_map(|pod| files_named_in(pod, &path, text.expose()));
            pending.extend(named.map(|path| (path, user)));
            files.insert(name, text);
        }
    }
    Ok(files)
}

async fn download(
    agent: &Agent,
    output: &File,
    saved: &Saved,
    files: &BTreeMap<String, Secret>,
) -> Result<()> {
    let ask = |offset, length| {
        agent.send(
            ReadSnapshot {
                name: NAME.to_owned(),
                offset,
                length,
            },
            &[],
            pieces::TIME_LIMIT,
        )
    };
    let size = ask(0, 0).await?.size;
    let mut writer = Writer::begin(output, saved, files, size)?;
    let write = |_, piece: SnapshotPiece| {
        Ok(writer.write(&BASE64_STANDARD.decode(piece.base64.expose())?)?)
    };
    pieces::transfer(0..size, |offset| Ok(ask(offset, pieces::SIZE)), write).await?;
    writer.finish()
}
