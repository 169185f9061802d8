//! etcd's members, alarms and data.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;
use crate::{Problem, observed::Observed};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty until it has started.
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

impl Member {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let address = |url: &String| url.split_once("://")?.1.parse::<SocketAddr>().ok();
        self.peer_urls
            .iter()
            .filter_map(address)
            .map(|address| address.ip())
    }

    pub fn is_at(&self, ip: IpAddr) -> bool {
        self.ips().any(|own| own == ip)
    }
}

/// As the quorum has it, never one member's stale view: data is discarded on the strength of this list.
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

/// etcd itself refuses a removal that would cost it quorum.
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

/// Each with the ID of the member that raised it.
pub async fn alarms(api: &Api<'_>) -> Result<Vec<(String, String)>> {
    let reply = api
        .etcd("/v3/maintenance/alarm", &json!({"action": "GET"}))
        .await?;
    let reply: Value =
        serde_json::from_str(&reply.context("etcd does not serve its alarms over HTTP")?)?;
    let field = |alarm: &Value, key: &str| super::objects::text(&alarm[key]).to_owned();
    Ok(super::objects::items(&reply["alarms"])
        .iter()
        .map(|it| (field(it, "memberID"), field(it, "alarm")))
        .collect())
}

/// What is wrong if a control plane that has joined has no etcd data on its disk.
pub fn lost_data(host: &Observed) -> Option<Problem> {
    host.facts
        .receipt
        .membership
        .as_ref()
        .filter(|it| it.stage == kbundle_protocol::Stage::Done)?;
    let data = host
        .facts
        .etcd
        .as_ref()
        .filter(|data| data.database_bytes.is_none())?;
    let problem = match &data.directory {
        Some(directory) => Problem::new(
            "etcd-data",
            format!(
                "etcd's data is missing from {}, so its kubelet is held back",
                directory.display()
            ),
            "mount it, and run `systemctl start kubelet` there; if it is lost, replace this control plane with `kbundle remove` and `kbundle apply`, or run `kbundle restore`",
        ),
        None => Problem::new(
            "etcd-data",
            "etcd keeps its data inside its container, where a restart loses it",
            "run `kbundle backup` now, take etcd's data-dir flag out of the inventory, and run `kbundle restore`",
        ),
    };
    Some(problem.on(host.host.label()))
}
