//! `support`: what someone outside the site needs to see, without its secrets.
//!
//! Only what is listed here and in the agent's `diagnosis` is collected, and all of that is then scrubbed.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures_util::{future::join_all, join};
use k8s_openapi::api::core::v1::{self, Node, Pod};
use kbundle_planner::{
    Problem,
    kube::{ClusterState, etcd::Member, objects::List},
    model::HostId,
    secrets::{Format, Scrubber},
    text,
};
use kbundle_protocol::{Diagnose, ReadFile, paths};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::status::{self, Examination, Status};
use crate::{
    fleet::{Access, Fleet},
    kube::{
        api::Api,
        path::{self, ApiPath},
    },
    operator::{Error, Event},
    session::with_hosts,
};

const CONFIGS: [(&str, Format); 18] = [
    (paths::API_NAME, Format::Json),
    (paths::POD_ROUTES, Format::Json),
    (paths::SYSTEM_SETTINGS, Format::Json),
    (paths::CONTAINERD_UNIT, Format::Text),
    ("/etc/cni/net.d/10-kbundle.conflist", Format::Json),
    (paths::CONTAINERD_CONFIG, Format::Toml),
    ("/etc/hosts", Format::Text),
    (paths::KUBELET_CONFIG, Format::Json),
    ("/etc/kubernetes/manifests/etcd.yaml", Format::Yaml),
    (
        "/etc/kubernetes/manifests/kbundle-lvscare.yaml",
        Format::Yaml,
    ),
    (
        "/etc/kubernetes/manifests/kube-apiserver.yaml",
        Format::Yaml,
    ),
    (
        "/etc/kubernetes/manifests/kube-controller-manager.yaml",
        Format::Yaml,
    ),
    (
        "/etc/kubernetes/manifests/kube-scheduler.yaml",
        Format::Yaml,
    ),
    ("/etc/resolv.conf", Format::Text),
    ("/etc/systemd/system/kbundle-vip.service", Format::Text),
    (paths::KUBELET_UNIT, Format::Text),
    (paths::KUBEADM_KUBELET_CONFIG, Format::Yaml),
    (paths::KUBEADM_FLAGS, Format::Text),
];
const REQUEST_TIME: Duration = Duration::from_secs(15);

/// A file's name in the archive, its format and its text, secrets and all.
type Raw = (String, Format, String);

pub struct Support {
    /// By name.
    pub files: BTreeMap<String, String>,
    /// The hosts that gave their files.
    pub hosts: Vec<String>,
    /// Why others did not.
    pub missed: Vec<Problem>,
}

/// Collects a support archive's files.
/// `inventory` is the text of `hosts.toml`, and `table` draws the status as the command of that name does.
pub async fn support(
    access: &Access<'_>,
    inventory: String,
    table: impl FnOnce(&Status) -> String,
) -> Result<Support, Error> {
    let mut raw = Vec::new();
    let (hosts, missed) = with_hosts(access, false, async |session| {
        let collect = async {
            let Examination { status, hosts, cluster, api } = status::examine(session).await;
            let fleet = session.fleet;
            access.operator.show(Event::Note("Collecting configuration and logs"));
            let certificates: Vec<_> = hosts.iter().flat_map(|host| &host.certificates).collect();
            raw.push(document("status.json", json!(status)));
            raw.push(("status.txt".to_owned(), Format::Text, table(&status)));
            raw.push(document("certificates.json", json!(certificates)));
            raw.push(document(
                "about.json",
                json!({"format": 1, "kbundle": env!("CARGO_PKG_VERSION"), "made": text::timestamp(std::time::SystemTime::now())}),
            ));
            let (of_hosts, of_cluster) = join!(
                join_all(fleet.hosts.iter().map(|host| of_host(fleet, host.id, host.name(access.inventory)))),
                of_cluster(&api, cluster.as_ref()),
            );
            raw.extend(of_hosts.into_iter().flatten().chain(of_cluster));
            let unreachable = fleet.absent.iter().filter_map(|absent| absent.unreachable.clone());
            (Vec::from_iter(fleet.hosts.iter().map(|host| host.name(access.inventory))), Problem::merged(fleet.blockers.iter().cloned().chain(unreachable)))
        };
        session.look(collect).await
    })
    .await?;

    // A secret that one file shows by its name is then known in all the others.
    let mut scrubber = Scrubber::default();
    let addons = access.inventory.addons.values();
    for text in addons.filter_map(|addon| addon.values_file.as_ref()) {
        scrubber.values_file(text);
    }
    let mut files = vec![("hosts.toml".to_owned(), scrubber.inventory(inventory))];
    let learn = |(name, format, text): Raw| (name, scrubber.document(format, text));
    files.extend(raw.into_iter().map(learn));
    let files = files
        .into_iter()
        .map(|(name, text)| (name, scrubber.finish(&text)))
        .collect();
    Ok(Support {
        files,
        hosts,
        missed,
    })
}

fn document(name: impl Into<String>, value: Value) -> Raw {
    (name.into(), Format::Json, value.to_string())
}

fn failure(name: &str, error: &anyhow::Error) -> Raw {
    (
        format!("{name}.error"),
        Format::Text,
        format!("{error:#}\n"),
    )
}

async fn of_host(fleet: &Fleet<'_>, index: HostId, name: String) -> Vec<Raw> {
    let (agent, observed) = (fleet.agent(index), &fleet.hosts[index]);
    let directory = format!("hosts/{name}");
    let mut facts = observed.facts.clone();
    let mut raw = Vec::new();
    if let Some(other) = &mut facts.other_containerd {
        raw.push((
            format!("{directory}/system/containerd.toml"),
            Format::Toml,
            std::mem::replace(&mut other.config, String::new().into())
                .expose()
                .to_owned(),
        ));
    }
    raw.push(document(
        format!("{directory}/facts.json"),
        json!({"facts": facts, "clock-ahead": observed.clock}),
    ));
    let read = CONFIGS.map(|(path, _)| agent.call(ReadFile { path: path.into() }));
    let (configs, diagnosis) = join!(join_all(read), agent.call(Diagnose {}));
    for ((path, format), text) in CONFIGS.into_iter().zip(configs) {
        let name = format!("{directory}/files{path}");
        match text {
            Ok(text) => raw.extend(text.map(|text| (name, format, text.expose().to_owned()))),
            Err(error) => raw.push(failure(&name, &error)),
        }
    }
    match diagnosis {
        Ok(files) => {
            // The names come from the host, and must not lead out of its directory.
            let inside = files
                .into_iter()
                .filter(|(name, _)| name.split('/').all(|part| !["", ".", ".."].contains(&part)));
            raw.extend(inside.map(|(name, text)| {
                (
                    format!("{directory}/{name}"),
                    Format::Text,
                    text.expose().to_owned(),
                )
            }));
        }
        Err(error) => raw.push(failure(&format!("{directory}/logs"), &error)),
    }
    raw
}

async fn of_cluster(api: &Api<'_>, cluster: Option<&ClusterState>) -> Vec<Raw> {
    let Some(cluster) = cluster else {
        return Vec::new();
    };
    // No annotation, and nothing of a pod's spec: anyone may have put anything there.
    let lists: [(&str, ApiPath, &[&str]); 3] = [
        (
            "nodes",
            path::all::<Node>(),
            &["/metadata/name", "/metadata/labels", "/spec", "/status"],
        ),
        (
            "pods",
            path::system::<Pod>(),
            &["/metadata/name", "/spec/nodeName", "/status"],
        ),
        (
            "events",
            path::system::<v1::Event>().limit(2000),
            &[
                "/lastTimestamp",
                "/type",
                "/reason",
                "/involvedObject/name",
                "/count",
                "/message",
            ],
        ),
    ];
    let read = async |(name, path, fields): (&str, ApiPath, &[&str])| {
        let name = format!("cluster/{name}.json");
        match timeout(REQUEST_TIME, list(api, &path, fields))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(items) => document(name, items),
            Err(error) => failure(&name, &error),
        }
    };
    let mut raw = join_all(lists.map(read)).await;
    let member =
        |it: &Member| json!({"id": it.id, "peer-urls": it.peer_urls, "learner": it.is_learner});
    raw.push(document(
        "cluster/etcd.json",
        cluster.etcd.iter().flatten().map(member).collect(),
    ));
    raw.push(document("cluster/kubeadm.json", cluster.config.clone()));
    raw.push(document("cluster/kbundle.json", json!(cluster.record)));
    raw
}

async fn list(api: &Api<'_>, path: &ApiPath, fields: &[&str]) -> Result<Value> {
    let items: Vec<Value> = match path.is_limited() {
        true => api.get::<List<Value>>(path).await?.items,
        false => api.list(path).await?,
    };
    let chosen = |item: &Value| {
        let field = |pointer: &&str| {
            Some((
                pointer[1..].replace('/', "."),
                item.pointer(pointer)?.clone(),
            ))
        };
        Value::Object(fields.iter().filter_map(field).collect())
    };
    Ok(items.iter().map(chosen).collect())
}
