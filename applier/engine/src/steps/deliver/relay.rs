//! Which host passes which pack to which, and the keys by which they know each other.
//!
//! Each pack has a tree of its own, over the hosts that lack it, so no host carries a pack for others alone.
//! A source always comes before its takers in the plan, so nobody waits in a circle.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use kbundle_bundles::Digest;
use kbundle_planner::{
    diff::NodeDiff,
    model::{HostId, Node},
};
use kbundle_protocol::{ClosePacks, JoinRelay, Secret};
use rcgen::{CertificateParams, DnType, KeyPair};
use tokio::{sync::SetOnce, time::timeout};

use crate::{
    fleet::Fleet,
    operator::{Event, Operator},
    transport::Agent,
};

/// Takers of one pack from one host. They share its uplink.
const FAN_OUT: usize = 2;
const OPENING_TIME: Duration = Duration::from_secs(15);
/// A closed port fails every host alike.
const MAX_WARNINGS: usize = 5;

/// Hosts go by their places in the fleet.
#[derive(Default)]
pub struct Relay<'a> {
    stations: BTreeMap<HostId, RelayHost<'a>>,
    fallbacks: Cell<usize>,
}

pub struct RelayHost<'a> {
    pub node: &'a Node<'a>,
    pub address: SocketAddr,
    key: Secret,
    certificate: String,
    /// By pack. The operator sends the others.
    sources: BTreeMap<Digest, HostId>,
    takers: BTreeSet<HostId>,
    /// It and its takers, while they still receive.
    users: Cell<usize>,
    /// Set once it listens, or to why it does not.
    obstacle: SetOnce<Option<String>>,
}

/// The source of each pack that a host gets from another.
fn trees(
    needs: impl IntoIterator<Item = (HostId, Digest)>,
) -> BTreeMap<HostId, BTreeMap<Digest, HostId>> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    let mut sources = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (host, pack) in needs {
        let earlier = holders.entry(pack).or_default();
        if let Some(place) = earlier.len().checked_sub(1) {
            sources
                .entry(host)
                .or_default()
                .insert(pack, earlier[place / FAN_OUT]);
        }
        earlier.push(host);
    }
    sources
}

/// A key and a certificate that signs itself. Its dates are centuries apart, as hosts' clocks may be wrong.
fn identity(node: &Node) -> Result<(Secret, String)> {
    let key = KeyPair::generate()?;
    let mut parameters = CertificateParams::new([node.ip().to_string()])?;
    parameters
        .distinguished_name
        .push(DnType::CommonName, format!("kbundle relay {}", node.id().0));
    let certificate = parameters.self_signed(&key)?;
    Ok((
        hex::encode(key.serialize_der()).into(),
        hex::encode(certificate.der()),
    ))
}

impl<'a> Relay<'a> {
    pub fn among(diffs: &[&NodeDiff<'a>], port: u16) -> Result<Self> {
        let mut sources = trees(diffs.iter().flat_map(|diff| {
            diff.packs
                .iter()
                .map(|pack| (diff.node.id(), pack.compressed.digest))
        }));
        let mut takers = BTreeMap::<_, BTreeSet<_>>::new();
        for (&taker, packs) in &sources {
            for &source in packs.values() {
                takers.entry(source).or_default().insert(taker);
            }
        }
        let mut relay = Self::default();
        for node in diffs.iter().map(|diff| diff.node) {
            let sources = sources.remove(&node.id()).unwrap_or_default();
            let takers = takers.remove(&node.id()).unwrap_or_default();
            if sources.is_empty() && takers.is_empty() {
                continue;
            }
            let (key, certificate) = identity(node).context("making the relay's keys")?;
            let station = RelayHost {
                node,
                address: SocketAddr::new(node.ip(), port),
                key,
                certificate,
                sources,
                users: Cell::new(1 + takers.len()),
                takers,
                obstacle: SetOnce::new(),
            };
            relay.stations.insert(node.id(), station);
        }
        Ok(relay)
    }

    pub fn includes(&self, node: &Node) -> bool {
        self.stations.contains_key(&node.id())
    }

    pub fn source(&self, node: &Node, pack: Digest) -> Option<&RelayHost<'a>> {
        self.stations
            .get(self.stations.get(&node.id())?.sources.get(&pack)?)
    }

    pub fn passes_on(&self, node: &Node, pack: Digest) -> bool {
        let takes = |taker: &HostId| self.stations[taker].sources.get(&pack) == Some(&node.id());
        self.stations
            .get(&node.id())
            .is_some_and(|station| station.takers.iter().any(takes))
    }

    /// Gives the host its key, and has it listen if it has takers.
    pub async fn join(&self, fleet: &Fleet<'_>, node: &Node<'_>) -> Result<()> {
        let Some(station) = self.stations.get(&node.id()) else {
            return Ok(());
        };
        let certificates = |hosts: &BTreeSet<HostId>| {
            hosts
                .iter()
                .map(|host| self.stations[host].certificate.clone())
                .collect()
        };
        let call = JoinRelay {
            address: station.address,
            key: station.key.clone(),
            certificate: station.certificate.clone(),
            sources: certificates(&station.sources.values().copied().collect()),
            takers: certificates(&station.takers),
        };
        station.settle(fleet.agent(node.id()).call(call).await?);
        Ok(())
    }

    /// The host needs no more packs. Each port closes as soon as nobody needs it.
    pub fn leave(&self, fleet: &Fleet<'_>, node: &Node) {
        let Some(station) = self.stations.get(&node.id()) else {
            return;
        };
        station.settle(Some("its own delivery failed".to_owned()));
        let used: BTreeSet<_> = station.sources.values().chain([&node.host.id]).collect();
        for station in used.into_iter().map(|host| &self.stations[host]) {
            station.users.set(station.users.get() - 1);
            if station.users.get() == 0 {
                close_unattended(fleet.agent(station.node.id()));
            }
        }
    }

    pub fn warn(&self, operator: &Operator, node: &Node, cause: &str) {
        let warning = match self.fallbacks.replace(self.fallbacks.get() + 1) {
            ..MAX_WARNINGS => format!("{}: going on over SSH, as {cause}", node.name),
            MAX_WARNINGS => "further hosts go on over SSH".to_owned(),
            _ => return,
        };
        operator.show(Event::Warning(&warning));
    }
}

/// Ends a host's transfers.
/// Nobody waits for the answer, as the host may have stalled. If this fails, the agent's end does the same.
pub fn close_unattended(agent: &Agent) {
    drop(agent.call_at_length(ClosePacks { suspect: false }));
}

impl RelayHost<'_> {
    /// Records whether it listens. Later calls are ignored.
    fn settle(&self, obstacle: Option<String>) {
        self.obstacle.set(obstacle).ok();
    }

    pub async fn listening(&self) -> Result<()> {
        let obstacle = timeout(OPENING_TIME, self.obstacle.wait()).await;
        match obstacle.map_err(|_| anyhow!("it did not begin to listen"))? {
            None => Ok(()),
            Some(obstacle) => Err(anyhow!("{obstacle}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pack_leaves_the_operator_once_and_passes_only_hosts_that_lack_it() {
        let [common, control, arm] = ["common", "control", "arm"].map(Digest::of);
        let needs = [
            (7, common),
            (7, control),
            (1, common),
            (1, control),
            (2, arm),
            (3, common),
            (4, common),
            (5, arm),
        ];
        let expected = [
            (1, [(common, 7), (control, 7)].into()),
            (3, [(common, 7)].into()),
            (4, [(common, 1)].into()),
            (5, [(arm, 2)].into()),
        ];
        let expected = expected.map(|(host, sources): (_, BTreeMap<_, _>)| {
            (
                HostId(host),
                BTreeMap::from_iter(sources.into_iter().map(|(pack, it)| (pack, HostId(it)))),
            )
        });
        assert_eq!(
            trees(needs.map(|(host, pack)| (HostId(host), pack))),
            BTreeMap::from(expected)
        );
    }
}
