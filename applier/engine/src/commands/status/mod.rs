//! `status`: how each host and the cluster are, and all that is wrong.

mod drift;
mod etcd;
mod history;
mod maintenance;
mod probes;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

pub use etcd::EtcdStatus;
use futures_util::{future::join_all, join};
pub use history::PastRun;
use kbundle_bundles::Digest;
use kbundle_manifests::inventory::Host;
use kbundle_planner::{
    Problem,
    checks::{self, health::of_node},
    diff::bundle::BundleInUse,
    kube::{ClusterState, objects::KubeNode},
    model::{Certificate, DesiredState, HostHealth, Intent, membership},
};
use kbundle_protocol::CertificateUse;
pub use maintenance::NewestBackup;
use serde::Serialize;

use crate::{
    bundle_source::BundleSource,
    fleet::Access,
    kube::{
        api::{Api, NoneServes},
        quorum,
    },
    observe::{
        misses::{self, Misses},
        vitals,
    },
    operator::Error,
    session::{Session, with_hosts},
};

#[derive(Debug, Serialize)]
pub struct Status {
    pub cluster: Option<String>,
    pub hosts: Vec<HostStatus>,
    pub etcd: Vec<EtcdStatus>,
    /// Those that hosts run. There are several while a cluster is partly upgraded.
    pub bundles: Vec<BundleInUse>,
    /// Oldest first.
    pub runs: Vec<PastRun>,
    /// The images that containerd was asked for in the last week and has not found, each with its hosts.
    #[serde(rename = "missing-images")]
    pub missing_images: Misses,
    /// The CA that expires first.
    #[serde(rename = "nearest-ca-expiry")]
    pub nearest_ca_expiry: Option<Certificate>,
    /// Worth knowing, and not wrong.
    pub notes: Vec<String>,
    pub problems: Vec<Problem>,
}

/// `None` is unknown, or does not apply to the host.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct HostStatus {
    pub name: String,
    pub role: &'static str,
    pub reachable: Option<bool>,
    pub ready: Option<bool>,
    pub kubelet_version: Option<String>,
    pub runtime_version: Option<String>,
    pub api_version: Option<String>,
    pub bundle: Option<Digest>,
    pub api_ready: Option<bool>,
    pub etcd_healthy: Option<bool>,
    /// Whether each gets connections.
    pub vip_backends: Option<BTreeMap<SocketAddr, bool>>,
    pub nearest_expiry: Option<Certificate>,
    pub newest_backup: Option<NewestBackup>,
}

pub async fn status(access: &Access<'_>) -> Result<Status, Error> {
    with_hosts(access, false, async |session| {
        Ok(session.look(examine(session)).await?.status)
    })
    .await
}

/// The status, and what it was made from.
pub struct Examination<'a> {
    pub status: Status,
    pub hosts: Vec<HostHealth<'a>>,
    pub cluster: Option<ClusterState>,
    /// Through the servers that are ready.
    pub api: Api<'a>,
}

pub async fn examine<'a>(session: &Session<'a>) -> Examination<'a> {
    let (hosts, mut problems) = vitals::hosts(session).await;
    let (mut upkeep, missed, servers, etcd, (runs, unread)) = join!(
        join_all(
            hosts
                .iter()
                .map(|health| maintenance::examine(session, health))
        ),
        misses::read(session),
        vitals::api_servers(session, &hosts),
        join_all(
            hosts
                .iter()
                .map(|health| etcd::check(session.fleet, health))
        ),
        history::read(session, &hosts),
    );
    let api = vitals::ready_api(session, &servers);
    let cluster = vitals::cluster(session, &api)
        .await
        .unwrap_or_else(|problem| {
            problems.push(problem);
            None
        });
    let (sources, unsupplied) = drift::sources(session, &hosts).await;

    let nodes = cluster.as_ref().map_or(&[][..], |cluster| &cluster.nodes);
    let mut rows = Vec::new();
    let mut claimed = Vec::new();
    let mut answered = hosts.iter().zip(etcd.iter().zip(&mut upkeep)).peekable();
    for listed in &session.access.inventory.hosts {
        let examined = answered.next_if(|(health, _)| health.host.config.label() == listed.label());
        let object = nodes.iter().find(|object| match examined {
            Some((health, _)) => object.name == health.name,
            None => may_be(listed, object),
        });
        claimed.extend(object.map(|object| &object.name));
        if examined.is_none()
            && session
                .access
                .selection
                .excludes(listed, object.map(|it| &*it.name))
        {
            continue;
        }
        let mut row = HostStatus::of(listed, object);
        let absent = session
            .fleet
            .absent
            .iter()
            .find(|absent| std::ptr::eq(absent.host, listed));
        row.reachable = absent.map(|absent| absent.is_stranger);
        if let Some((health, (etcd, (newest_backup, failed_jobs)))) = examined {
            row.newest_backup = newest_backup.take();
            problems.append(failed_jobs);
            let server = servers.get(&health.host.id);
            row.add(health, &sources);
            row.api_ready = server.map(Result::is_ok);
            row.etcd_healthy = etcd.as_ref().map(Result::is_ok);
            problems.extend(checks::certificates::problems(health));
            problems.extend(checks::status::of_host(
                &quorum::needed(session.fleet),
                health,
                server
                    .and_then(|it| it.as_ref().err())
                    .map(without_failover),
                etcd.as_ref(),
            ));
            problems.extend(checks::status::unfinished(health, object));
            problems.extend(
                cluster
                    .as_ref()
                    .and_then(|it| checks::status::stale_dns(health, it)),
            );
            problems
                .extend(checks::status::registration(health, object).filter(|_| cluster.is_some()));
        }
        problems.extend(object.into_iter().flat_map(of_node));
        rows.push(row);
    }
    let unlisted = nodes
        .iter()
        .filter(|object| !claimed.contains(&&object.name));
    problems.extend(unlisted.map(checks::status::unlisted));
    problems.extend(cluster.iter().flat_map(checks::status::of_cluster));
    if session.access.inventory.cluster.corefile.is_none() {
        let unused = |cluster| checks::status::unused_name_servers(&session.fleet.hosts, cluster);
        problems.extend(cluster.iter().filter_map(unused));
    }
    if cluster.is_some() {
        problems.extend(maintenance::floating_ip(session, &api).await);
    }
    let whole = async {
        let Some(cluster) = &cluster else {
            return Default::default();
        };
        // The add-ons are those of a control plane's bundle.
        let bundles = hosts
            .iter()
            .filter(|health| health.is_control_plane())
            .chain(&hosts)
            .filter_map(|health| health.host.facts.receipt.bundle);
        let source = bundles
            .into_iter()
            .find_map(|id| sources.iter().find(|it| it.id == id));
        let desired = source.map(|it| {
            DesiredState::new(
                &it.lock,
                session.access.inventory,
                None,
                &session.fleet.hosts,
                Some(cluster),
                Intent::Inspect,
            )
        });
        let found = async {
            match &desired {
                Some(desired) => {
                    probes::of_cluster(desired, &api, cluster, |name| {
                        rows.iter().any(|row| row.name == name)
                    })
                    .await
                }
                None => Default::default(),
            }
        };
        join!(found, etcd::read(&api, cluster))
    };
    let (of_hosts, (of_cluster, members)) = join!(
        drift::find(session, &hosts, &sources, cluster.as_ref(), &api),
        whole
    );
    problems.extend(members.iter().filter_map(EtcdStatus::problem));
    problems.extend(of_cluster.problems.into_iter().chain(of_hosts.problems));
    problems.extend(unsupplied.into_iter().chain(unread));

    let mut notes = [of_hosts.notes, of_cluster.notes].concat();
    notes.extend(
        missed
            .as_ref()
            .err()
            .map(|error| format!("The images that nodes have missed could not be read: {error:#}")),
    );
    if sources.len() > 1 {
        notes.push(format!(
            "The cluster is partly upgraded: its hosts run {} bundles.",
            sources.len()
        ));
    }
    if cluster.is_none() && hosts.iter().any(|it| it.host.has_joined()) {
        notes.push(
            "Without the API, readiness is unknown and configuration was not compared.".to_owned(),
        );
    }
    let loaded = BTreeSet::from_iter(
        cluster
            .iter()
            .flat_map(|it| &it.loaded.images)
            .map(|it| it.name()),
    );
    notes.extend(
        loaded
            .iter()
            .map(|name| format!("{name} is loaded, besides the bundle's images.")),
    );
    let cordoned = nodes.iter().filter(|object| {
        object
            .taints
            .iter()
            .any(|taint| taint["key"] == "node.kubernetes.io/unschedulable")
    });
    notes.extend(cordoned.map(|object| format!("{} is cordoned.", object.name)));
    let certificates = hosts.iter().flat_map(|it| &it.certificates);
    let authorities = certificates
        .filter(|it| it.purpose == CertificateUse::Authority && it.seconds_left.is_some());
    let nearest_ca_expiry = authorities.min_by_key(|it| it.seconds_left).cloned();
    notes.extend(
        nearest_ca_expiry
            .as_ref()
            .and_then(checks::certificates::authority_notice),
    );
    let name = membership::cluster_name(&session.fleet.hosts);
    let status = Status {
        cluster: name.map(str::to_owned),
        hosts: rows,
        bundles: sources.iter().map(BundleSource::summary).collect(),
        etcd: members,
        runs,
        missing_images: missed.unwrap_or_default(),
        nearest_ca_expiry,
        notes,
        problems: Problem::merged(problems),
    };
    Examination {
        status,
        hosts,
        cluster,
        api,
    }
}

/// An API server's own error, without the words about trying other control planes.
fn without_failover(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(usize::from(error.is::<NoneServes>()));
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

/// Whether a Node is that of a host which has not said its name.
fn may_be(host: &Host, object: &KubeNode) -> bool {
    let (name, ips) = (&object.name, &object.internal_ips);
    if let Some(given) = &host.name {
        return given.as_str() == name;
    }
    let is_at = |address: &str| match address.parse() {
        Ok(ip) => ips.contains(&ip),
        Err(_) => {
            address.eq_ignore_ascii_case(name)
                || address.to_lowercase().starts_with(&format!("{name}."))
        }
    };
    host.node_ips.iter().any(|ip| ips.contains(ip))
        || host
            .address
            .as_ref()
            .is_some_and(|address| is_at(&address.host))
}

impl HostStatus {
    fn of(host: &Host, object: Option<&KubeNode>) -> Self {
        Self {
            name: object.map_or_else(|| host.label(), |object| object.name.clone()),
            role: host.role.as_str(),
            ready: object.map(KubeNode::is_ready),
            kubelet_version: object.map(|it| it.kubelet.clone()),
            runtime_version: object.map(|it| it.runtime.clone()),
            ..Self::default()
        }
    }

    fn add(&mut self, health: &HostHealth, sources: &[BundleSource]) {
        self.name = health.name.clone();
        self.reachable = Some(true);
        self.bundle = health.host.facts.receipt.bundle;
        self.api_version = health.vitals.api_version.clone();
        self.vip_backends = health.vitals.vip.clone().and_then(Result::ok);
        self.nearest_expiry = health
            .certificates
            .iter()
            // One that cannot be read is a problem of its own, and must not hide the others' expiry.
            .min_by_key(|it| it.seconds_left.unwrap_or(i64::MAX))
            .cloned();
        let source = sources.iter().find(|source| Some(source.id) == self.bundle);
        let installed = source.map(|source| format!("v{}", source.lock.kubernetes));
        self.kubelet_version = self.kubelet_version.take().or(installed);
    }
}
