//! etcd's members, with their sizes and alarms.

use anyhow::{Result, ensure};
use futures_util::{future::join_all, join};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::status::UnhealthyEtcd,
    diff::change::ETCD,
    kube::{
        ClusterState,
        etcd::{Health, Member, Status},
    },
    model::HostHealth,
    text::megabytes,
};
use kbundle_protocol::{Flag, etcd_quota};
use serde::Serialize;

use crate::{
    fleet::Fleet,
    kube::{api::Api, etcd},
};

/// From this share of its quota on, there is little time left to act.
const FULL_PERCENT: u64 = 90;
/// A dead member's host may drop what it is sent.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(3);

#[derive(Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct EtcdStatus {
    pub name: String,
    pub learner: bool,
    pub leader: bool,
    /// Of its database. `None` if it did not answer.
    pub bytes: Option<u64>,
    pub quota_bytes: u64,
    pub alarms: Vec<String>,
}

pub async fn read(api: &Api<'_>, cluster: &ClusterState) -> Vec<EtcdStatus> {
    let Some(members) = &cluster.etcd else {
        return Vec::new();
    };
    let quota_bytes = etcd_quota(&Flag::listed(&cluster.config, ETCD));
    let ask = async |member: &Member| {
        let status = tokio::time::timeout(PATIENCE, etcd::status(api, member));
        status.await.ok().and_then(Result::ok).unwrap_or_default()
    };
    let (statuses, alarms) = join!(join_all(members.iter().map(ask)), etcd::alarms(api));
    let describe = |(member, status): (&Member, Status)| EtcdStatus {
        name: member.name.clone(),
        learner: member.is_learner,
        leader: status.leader == member.id,
        bytes: status.db_size.parse().ok(),
        quota_bytes,
        alarms: alarms
            .iter()
            .flatten()
            .filter(|it| it.member_id == member.id)
            .map(|it| it.name.clone())
            .collect(),
    };
    members.iter().zip(statuses).map(describe).collect()
}

impl EtcdStatus {
    pub(super) fn problem(&self) -> Option<Problem> {
        let bytes = self.bytes.filter(|&bytes| {
            self.alarms.is_empty() && bytes > self.quota_bytes / 100 * FULL_PERCENT
        })?;
        let cause = format!(
            "etcd's database has {} of its quota of {}",
            megabytes(bytes),
            megabytes(self.quota_bytes)
        );
        let remedy = "delete objects, or raise quota-backend-bytes under [cluster.etcd.args]: the control planes defragment it by themselves";
        Some(Problem::new(Check::Etcd, cause, remedy).on(&self.name))
    }
}

impl std::fmt::Display for EtcdStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = self.bytes.map_or("no answer".to_owned(), |bytes| {
            format!("{} of {}", megabytes(bytes), megabytes(self.quota_bytes))
        });
        let roles = [("leader", self.leader), ("learner", self.learner)]
            .into_iter()
            .filter(|(_, is_so)| *is_so);
        let words = roles
            .map(|(role, _)| role.to_owned())
            .chain(self.alarms.iter().map(|alarm| format!("alarm {alarm}")));
        write!(
            f,
            "etcd on {}: {}",
            self.name,
            Vec::from_iter([size].into_iter().chain(words)).join(", ")
        )
    }
}

/// Asks a host's own etcd for its health. A healthy member has a quorum and no alarm.
/// `None` for a host without an etcd of its own.
pub async fn check(fleet: &Fleet<'_>, host: &HostHealth<'_>) -> Option<Result<()>> {
    let has_etcd = host.certificates.iter().any(|it| it.name == "etcd-server");
    let request = etcd::request(
        host.endpoint().filter(|_| has_etcd)?.address.ip(),
        "/health",
        None,
    );
    let ask = async {
        let body = fleet.agent(host.host.id).call(request).await?.body;
        let health: Health = serde_json::from_str(body.expose()).unwrap_or_default();
        let is_healthy = health.is_healthy();
        let reason = health.reason.unwrap_or(body.expose().to_owned());
        ensure!(is_healthy, UnhealthyEtcd { reason });
        Ok(())
    };
    Some(ask.await)
}
