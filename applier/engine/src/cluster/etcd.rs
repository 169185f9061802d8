//! etcd's list of members.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use super::api::Api;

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
