//! `backup`: etcd's data and the cluster's keys, from one healthy control plane.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Seek,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use kbundle_bundles::{Blob, Digest};
use kbundle_protocol::{DropSnapshot, ReadFile, ReadSnapshot, SaveSnapshot, Secret};
use serde::Serialize;
use serde_json::Value;

use super::{
    archive::{Backup, PKI, Saved, Writer},
    name_of,
};
use crate::cluster::quorum;
use crate::{
    Access, Event, Problem, Stop,
    access::Agent,
    cluster::{self, ClusterState, SYSTEM_CONFIG_MAPS, api::ETCD_PORT, objects::ConfigMap},
    session::{Session, with_hosts},
    supply::Supply,
};

/// Always the same, so that the next backup replaces one that a killed run left.
const NAME: &str = "backup.db";
const PIECE: u64 = 512 << 10;
/// Pieces on their way.
const WINDOW: usize = 6;
const SNAPSHOT_TIME: Duration = Duration::from_secs(35 * 60);
const PIECE_TIME: Duration = Duration::from_secs(600);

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
    host: usize,
    etcd: SocketAddr,
    bundle: Digest,
}

/// `path` gets the file only once all of it has been read back and checked.
pub async fn backup(access: &Access<'_>, path: &Path) -> Result<Summary, Stop> {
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
async fn fetch(session: &Session<'_>, output: &File) -> Result<(String, Vec<String>), Stop> {
    let cluster = session.cluster().await?;
    let source = session.guard(choose(session, &cluster)).await?;
    let agent = session.fleet.agent(source.host);
    let name = name_of(&session.fleet.hosts[source.host], session.access.inventory);
    session
        .access
        .operator
        .show(Event::Note(&format!("Saving etcd's snapshot on {name}")));
    let fetched = session
        .guard(async {
            let saved = describe(session, &cluster, source.bundle).await?;
            let files = read_files(agent, &cluster.config).await.map_err(|error| {
                Problem::new(
                    "pki",
                    error,
                    "a restore needs it: put it on that host, or leave the host out with --exclude",
                )
                .on(&name)
            })?;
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
            Ok::<_, Stop>(files.into_keys().collect())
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
async fn choose(session: &Session<'_>, cluster: &ClusterState) -> Result<Source, Stop> {
    if cluster.etcd.is_none() {
        let cause = "the cluster's etcd does not run on its control planes";
        return Err(Problem::new(
            "external-etcd",
            cause,
            "back that etcd up with its own tools",
        )
        .into());
    }
    let voters = quorum::voters(&session.api).await?;
    let mut other = None;
    for host in cluster::voices(session.fleet) {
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
        let supply = Supply::stored(session.fleet, bundle).await?;
        if supply.is_some_and(|supply| {
            cluster.config["kubernetesVersion"] == format!("v{}", supply.lock.kubernetes)
        }) {
            return Ok(source);
        }
        other.get_or_insert(source);
    }
    let cause = "no control plane that kbundle manages has a healthy etcd member";
    other.ok_or_else(|| {
        session.blocked(vec![Problem::new(
            "etcd",
            cause,
            "bring one up, or adopt one",
        )])
    })
}

async fn describe(session: &Session<'_>, cluster: &ClusterState, bundle: Digest) -> Result<Saved> {
    let map: ConfigMap = session
        .api
        .get(&format!("{SYSTEM_CONFIG_MAPS}/kubelet-config"))
        .await?;
    let kubelet = map
        .data
        .get("kubelet")
        .context("the cluster holds no configuration for kubelets")?;
    Ok(Saved {
        cluster: cluster.config["clusterName"]
            .as_str()
            .unwrap_or("kubernetes")
            .to_owned(),
        created: crate::timestamp(SystemTime::now()),
        bundle,
        server: cluster.server.clone(),
        record: cluster.record.clone(),
        cluster_configuration: cluster.config.clone(),
        kubelet_configuration: yaml_serde::from_str(kubelet)
            .context("reading the kubelets' configuration")?,
    })
}

/// The flags that name a file which all control planes share.
const FILE_FLAGS: [&str; 13] = [
    "admission-control-config-file",
    "audit-policy-file",
    "audit-webhook-config-file",
    "authentication-config",
    "authentication-token-webhook-config-file",
    "authorization-config",
    "authorization-webhook-config-file",
    "config",
    "egress-selector-config-file",
    "encryption-provider-config",
    "oidc-ca-file",
    "token-auth-file",
    "tracing-config-file",
];

/// The host's files that the components mount one by one, and those that their flags name, however they are mounted.
pub(super) fn mounted_files(config: &Value) -> Vec<String> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let volumes = ["apiServer", "controllerManager", "scheduler"]
        .iter()
        .flat_map(|name| list(&config[name]["extraVolumes"]));
    let mut files: Vec<_> = volumes
        .filter(|volume| volume["pathType"] == "File")
        .map(|volume| text(&volume["hostPath"]))
        .collect();
    let flags = ["apiServer", "scheduler"].into_iter().flat_map(|name| {
        list(&config[name]["extraArgs"])
            .into_iter()
            .map(move |flag| (name, flag))
    });
    for (component, flag) in
        flags.filter(|(_, flag)| FILE_FLAGS.iter().any(|name| flag["name"] == *name))
    {
        let inside = text(&flag["value"]);
        let on_host = list(&config[component]["extraVolumes"])
            .into_iter()
            .find_map(|volume| {
                let rest = Path::new(&inside)
                    .strip_prefix(text(&volume["mountPath"]))
                    .ok()?;
                let path: PathBuf = Path::new(&text(&volume["hostPath"]))
                    .join(rest)
                    .components()
                    .collect();
                Some(path.to_string_lossy().into_owned())
            });
        files.push(on_host.unwrap_or(inside));
    }
    files.sort();
    files.dedup();
    files
}

async fn read_files(agent: &Agent, config: &Value) -> Result<BTreeMap<String, Secret>> {
    let mut files = BTreeMap::new();
    for path in PKI
        .map(str::to_owned)
        .into_iter()
        .chain(mounted_files(config))
    {
        let text = agent
            .call(ReadFile {
                path: path.clone().into(),
            })
            .await?;
        let text = text.with_context(|| format!("it has no {path}"))?;
        files.insert(path, text);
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
            PIECE_TIME,
        )
    };
    let size = ask(0, 0).await?.size;
    let mut writer = Writer::begin(output, saved, files, size)?;
    let offsets = (0..size).step_by(PIECE as usize);
    let mut pieces = stream::iter(offsets)
        .map(|offset| ask(offset, PIECE))
        .buffered(WINDOW);
    while let Some(piece) = pieces.next().await {
        writer.write(&BASE64_STANDARD.decode(piece?.base64.expose())?)?;
    }
    writer.finish()
}
