//! etcd's members, and the rules of its quorum.

use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;

/// The remedy for an etcd that is out of quota.
pub const RELIEVE: &str = "run `kbundle apply --repair`, which compacts and defragments it; if its data is too much, delete objects first, \
                           or raise quota-backend-bytes under [cluster.etcd.args]";

/// The annotation on its pod by which kubeadm finds a member.
pub const ADVERTISED_URLS: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";

/// The alarm that a member raises when its database is over the quota.
pub const NO_SPACE: &str = "NOSPACE";

pub const PEER_PORT: u16 = 2380;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Alarm {
    #[serde(rename = "memberID")]
    pub member_id: String,
    #[serde(rename = "alarm")]
    pub name: String,
}

/// What a member says of itself. etcd writes its numbers as text.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub leader: String,
    pub db_size: String,
    errors: Option<Vec<String>>,
}

impl Status {
    pub fn is_full(&self) -> bool {
        self.errors.iter().flatten().any(|it| it.contains(NO_SPACE))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Health {
    health: String,
    /// Why it is not healthy.
    pub reason: Option<String>,
}

impl Health {
    pub fn is_healthy(&self) -> bool {
        self.health == "true"
    }
}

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

/// etcd's voters without some of them.
pub struct Remainder<'a> {
    all: usize,
    staying: Vec<&'a Voter>,
}

impl<'a> Remainder<'a> {
    pub fn of(voters: &'a [Voter], goes: impl Fn(&Member) -> bool) -> Self {
        let staying = voters.iter().filter(|voter| !goes(&voter.member));
        Self {
            all: voters.len(),
            staying: staying.collect(),
        }
    }

    /// How many stay.
    pub fn size(&self) -> usize {
        self.staying.len()
    }

    pub fn is_whole(&self) -> bool {
        self.size() == self.all
    }

    pub fn healthy(&self) -> usize {
        self.size() - self.down().len()
    }

    /// The names of those that stay and are not healthy.
    pub fn down(&self) -> Vec<&'a str> {
        let down = self.staying.iter().filter(|voter| !voter.healthy);
        down.map(|voter| &*voter.member.name).collect()
    }

    /// Whether etcd has a quorum while the others are stopped, and still members.
    pub fn survives_a_stop(&self) -> bool {
        self.healthy() > self.all / 2
    }

    /// Whether it has one once the others are members no longer.
    pub fn survives_a_removal(&self) -> bool {
        self.healthy() > self.size() / 2
    }
}

/// Why etcd cannot do without the members with these IDs.
pub fn loss(voters: &[Voter], leaving: &[&str]) -> Option<String> {
    let rest = Remainder::of(voters, |member| leaving.contains(&&*member.id));
    (!rest.is_whole() && !rest.survives_a_removal()).then(|| {
        format!(
            "etcd would lose its quorum: {} of the {} members that stay would be healthy (not {})",
            rest.healthy(),
            rest.size(),
            rest.down().join(", ")
        )
    })
}
