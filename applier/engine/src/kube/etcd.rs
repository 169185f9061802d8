//! etcd's members, alarms and data.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use kbundle_planner::kube::{
    ETCD_PORT,
    etcd::{Alarm, Member, NO_SPACE, Status},
};
use kbundle_protocol::{Http, Server};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::api::Api;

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

pub async fn alarms(api: &Api<'_>) -> Result<Vec<Alarm>> {
    #[derive(Deserialize)]
    struct Reply {
        alarms: Option<Vec<Alarm>>,
    }
    let reply = api
        .etcd("/v3/maintenance/alarm", &json!({"action": "GET"}))
        .await?;
    let reply = reply.context("etcd does not serve its alarms over HTTP")?;
    Ok(serde_json::from_str::<Reply>(&reply)?
        .alarms
        .unwrap_or_default())
}

pub async fn is_full(api: &Api<'_>) -> Result<bool> {
    match api.etcd("/v3/maintenance/status", &json!({})).await? {
        Some(reply) => Ok(serde_json::from_str::<Status>(&reply)?.is_full()),
        None => Ok(false),
    }
}

pub async fn clear_quota_alarms(api: &Api<'_>) -> Result<()> {
    for alarm in alarms(api).await?.iter().filter(|it| it.name == NO_SPACE) {
        let request =
            json!({"action": "DEACTIVATE", "memberID": alarm.member_id, "alarm": NO_SPACE});
        api.etcd("/v3/maintenance/alarm", &request).await?;
    }
    Ok(())
}

/// A request to the member at `ip`. With a body, it is a POST.
pub fn request(ip: IpAddr, path: &str, body: Option<Value>) -> Http {
    Http {
        server: Server::Etcd,
        address: SocketAddr::new(ip, ETCD_PORT),
        method: if body.is_some() { "POST" } else { "GET" }.to_owned(),
        path: path.to_owned(),
        content_type: "application/json".to_owned(),
        body: body.map(|body| body.to_string().into()),
    }
}

/// Asks one member, from whichever control plane is in use.
pub async fn ask<T: DeserializeOwned>(
    api: &Api<'_>,
    member: &Member,
    path: &str,
    body: Option<Value>,
) -> Result<T> {
    let ip = member
        .ips()
        .next()
        .context("the member has no IP address")?;
    let reply = api.agent()?.call(request(ip, path, body)).await?;
    let body = reply.body.expose();
    ensure!(
        reply.status == 200,
        "etcd answered {}: {}",
        reply.status,
        body.trim()
    );
    Ok(serde_json::from_str(body)?)
}

pub async fn status(api: &Api<'_>, member: &Member) -> Result<Status> {
    ask(api, member, "/v3/maintenance/status", Some(json!({}))).await
}
