//! etcd's members, and the rules of its quorum.

use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;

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

#[derive(Debug, Clone)]
pub struct Voter {
    pub member: Member,
    pub healthy: bool,
}

pub fn has_majority(healthy: usize, voters: usize) -> bool {
    healthy > voters / 2
}

/// Why etcd cannot do without the members with these IDs.
pub fn loss(voters: &[Voter], leaving: &[&str]) -> Option<String> {
    let staying: Vec<_> = voters
        .iter()
        .filter(|voter| !leaving.contains(&&*voter.member.id))
        .collect();
    let down: Vec<_> = staying
        .iter()
        .filter(|voter| !voter.healthy)
        .map(|voter| &*voter.member.name)
        .collect();
    let healthy = staying.len() - down.len();
    (staying.len() < voters.len() && !has_majority(healthy, staying.len())).then(|| {
        format!("etcd would lose its quorum: {healthy} of the {} members that stay would be healthy (not {})", staying.len(), down.join(", "))
    })
}
