//! etcd's members, alarms and data.

use anyhow::{Context, Result};
use kbundle_planner::kube::{etcd::Member, objects};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;

/// The annotation on its pod by which kubeadm finds a member.
pub const ADVERTISED_URLS: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";

/// etcd's members as the quorum has them, never one member's stale view: data is discarded on the strength of this list.
pub async fn members(api: &Api<'_>) -> Result<Vec<Member>> {
    #[derive(Deserialize)]
    struct Reply {
        members: Vec<Member>,
    }
    let reply = api
        .etcd("/v3/cluster/member/list", &json!({"linearizable": true}))
        .await?;
    let reply = reply.context("etcd does not serve its list of members over HTTP")?;
    Ok(serde_json::from_str::<Reply>(&reply)
        .context("reading etcd's members")?
        .members)
}

/// Takes a member out of etcd. etcd itself refuses a removal that would cost it quorum.
pub async fn remove(api: &Api<'_>, member: &Member) -> Result<()> {
    api.etcd("/v3/cluster/member/remove", &json!({"ID": member.id}))
        .await?;
    let stays = members(api)
        .await?
        .iter()
        .any(|other| other.id == member.id);
    anyhow::ensure!(
        !stays,
        "etcd still lists the member at {}",
        member.peer_urls.join(", ")
    );
    Ok(())
}

/// etcd's alarms, each after the ID of the member that raised it.
pub async fn alarms(api: &Api<'_>) -> Result<Vec<(String, String)>> {
    let reply = api
        .etcd("/v3/maintenance/alarm", &json!({"action": "GET"}))
        .await?;
    let reply: Value =
        serde_json::from_str(&reply.context("etcd does not serve its alarms over HTTP")?)?;
    let field = |alarm: &Value, key: &str| objects::text(&alarm[key]).to_owned();
    Ok(objects::items(&reply["alarms"])
        .iter()
        .map(|it| (field(it, "memberID"), field(it, "alarm")))
        .collect())
}

/// The remedy for an etcd that is out of quota.
pub const RELIEVE: &str = "run `kbundle apply --repair`, which compacts and defragments it; if its data is too much, delete objects first, \
                           or raise quota-backend-bytes under [cluster.etcd.args]";

pub async fn is_full(api: &Api<'_>) -> Result<bool> {
    let status = api.etcd("/v3/maintenance/status", &json!({})).await?;
    Ok(status.is_some_and(|it| it.contains("alarm:NOSPACE")))
}

pub async fn clear_quota_alarms(api: &Api<'_>) -> Result<()> {
    for (member, alarm) in alarms(api)
        .await?
        .into_iter()
        .filter(|(_, alarm)| alarm == "NOSPACE")
    {
        let request = json!({"action": "DEACTIVATE", "memberID": member, "alarm": alarm});
        api.etcd("/v3/maintenance/alarm", &request).await?;
    }
    Ok(())
}
