//! Takes a node through the probe's hops.

use std::{
    cell::RefCell,
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use kbundle_planner::{
    kube::{
        kube_proxy::{NAME, has_never_ended, instability, keeps_crashing, restarts},
        objects::KubeNode,
    },
    model::{JoinState, Node},
};
use kbundle_protocol::{ConnectFromProbe, FirstCniConfig, PROBE_PORT, ResolveInProbe, paths};
use tokio::time::{Instant, sleep};

use super::{
    outcome::{Failure, Gap, Hop},
    pod::{Pod, Start, sweep},
    request::Probe,
    scheduling,
};
use crate::{
    clock,
    kube::{self, dns, kube_proxy},
};

/// How many pods on other nodes are tried. One that answers is enough.
const PEERS: usize = 3;
/// How long a node that others may have no route to gets to reach them all the same.
const UNROUTED_PATIENCE: Duration = Duration::from_secs(10);

/// Tells when waiting for kube-proxy is of no use.
#[derive(Default)]
struct Crashes {
    first_count: Option<u64>,
    /// It has crashed often, and again since the first look. Until then its cause may have been mended.
    go_on: bool,
}

impl Crashes {
    fn note(&mut self, proxy: &serde_json::Value) {
        let first = *self.first_count.get_or_insert(restarts(proxy));
        self.go_on = keeps_crashing(proxy, (first + 1).max(3));
    }
}

impl Probe<'_> {
    /// Probes the node, and returns what could not be shown. A hop that fails for good is a [`Failure`].
    pub async fn run(&self) -> Result<Option<Gap>> {
        sweep(self.api, Some(self.node)).await?;
        let (pod, peer) = (Pod::new(self, self.node)?, RefCell::new(None));
        let scheduling = async {
            match self.schedules {
                true => scheduling::prove(self).await.map(drop),
                false => Ok(()),
            }
        };
        let (outcome, scheduled) = futures_util::join!(self.until_passed(&pod, &peer), scheduling);
        let mut ended = pod.end().await;
        if let Some(peer) = peer.take() {
            ended = ended.and(peer.end().await);
        }
        let gap = outcome?;
        scheduled?;
        ended.context("removing the probe's pod")?;
        Ok(gap)
    }

    async fn until_passed<'p>(
        &'p self,
        pod: &Pod<'p>,
        peer: &RefCell<Option<Pod<'p>>>,
    ) -> Result<Option<Gap>> {
        let (start, mut unrouted_since) = (Instant::now(), None);
        let mut crashes = Crashes::default();
        loop {
            let attempt = match pod.start().await? {
                Start::Running(addresses) => self.hops(pod, &addresses, peer, &mut crashes).await?,
                Start::Waiting(cause) => Err(Failure {
                    hop: Hop::Start,
                    cause,
                }),
                Start::Full(cause) if self.was_as_full().await? => {
                    return Ok(Some(Gap::Full(cause)));
                }
                Start::Full(cause) => Err(Failure {
                    hop: Hop::Start,
                    cause,
                }),
            };
            let Err(mut failure) = attempt else {
                return Ok(None);
            };
            let is_late = start.elapsed() > self.limit || crashes.go_on;
            if self.may_be_unrouted
                && [Hop::Peer, Hop::Inbound, Hop::Name].contains(&failure.hop)
                && (is_late
                    || unrouted_since.get_or_insert_with(Instant::now).elapsed()
                        > UNROUTED_PATIENCE)
            {
                return Ok(Some(Gap::Unrouted(failure.hop)));
            } else if is_late {
                failure.cause += &self.clues(failure.hop, pod).await;
                return Err(failure.into());
            }
            crate::wait::show(Some(&failure.to_string()));
            sleep(Duration::from_millis(150) + start.elapsed().min(Duration::from_secs(60)) / 30)
                .await;
        }
    }

    async fn object(&self) -> Result<KubeNode> {
        self.api.get(&kube::node(&self.node.name)).await
    }

    /// A node that is busy is not broken, unless this run has taken room from it.
    async fn was_as_full(&self) -> Result<bool> {
        let Some(before) = self.node.object.filter(|_| self.node.worked()) else {
            return Ok(false);
        };
        let now = self.object().await?.allocatable;
        Ok(["pods", "cpu", "memory"]
            .iter()
            .all(|&key| now.get(key) == before.allocatable.get(key)))
    }

    async fn hops<'p>(
        &'p self,
        pod: &Pod<'p>,
        addresses: &[IpAddr],
        peer: &RefCell<Option<Pod<'p>>>,
        crashes: &mut Crashes,
    ) -> Attempt {
        let (desired, node) = (self.desired, self.node);
        // A network add-on may hand out addresses in its own way.
        if desired.settings.has_default_network() {
            let ranges = self.object().await?.pod_cidrs;
            if let Some(range) = ranges
                .iter()
                .find(|range| !addresses.iter().any(|ip| range.contains(ip)))
            {
                let own = addresses
                    .first()
                    .map_or("none".to_owned(), IpAddr::to_string);
                return failed(
                    Hop::Address,
                    format!("it has {own}, and the range is {range}"),
                );
            }
        }
        // Where it was deleted, the site may have put something else in its place.
        if desired.has_kube_proxy()
            && desired
                .cluster
                .is_none_or(|it| it.kube_proxy_set().is_some())
        {
            let pods = kube_proxy::pods(self.api, Some(node.name.as_str())).await?;
            // A node that is joining has no rules but those that this kube-proxy writes, so the next hop vouches for it.
            let is_first =
                node.join_state != JoinState::Member && pods.first().is_some_and(has_never_ended);
            if let Some(doubt) = instability(pods.first(), clock::now_ahead_by(node.host.clock.0))
                .filter(|_| !is_first)
            {
                pods.iter().take(1).for_each(|proxy| crashes.note(proxy));
                return failed(Hop::KubeProxy, doubt);
            }
        }
        // The Service `kubernetes` has the first address of the range.
        let range = desired
            .settings
            .service_cidrs
            .first()
            .context("the cluster has no Service range")?;
        let service = range
            .hosts()
            .find(|ip| *ip != range.network())
            .context("the Service range is empty")?;
        if let Err(cause) = self
            .connect(pod, vec![SocketAddr::new(service, 443)])
            .await?
        {
            return failed(Hop::Service, cause);
        }
        let servers = dns::servers(self.api).await?;
        if self.resolves && servers.is_empty() {
            return failed(Hop::Name, "CoreDNS has no ready pod");
        }
        let elsewhere = servers.iter().filter(|it| it.node != node.name.as_str());
        let mut targets =
            Vec::from_iter(elsewhere.take(PEERS).map(|it| SocketAddr::new(it.ip, 53)));
        if targets.is_empty()
            && let Some(helper) = self.helper(peer.take()).await?
        {
            let started = helper.start().await;
            let name = &helper.node.name;
            peer.replace(Some(helper));
            match started? {
                Start::Running(addresses) => {
                    targets.extend(addresses.first().map(|&ip| SocketAddr::new(ip, PROBE_PORT)))
                }
                Start::Waiting(cause) => {
                    return failed(Hop::Peer, format!("none starts on {name}: {cause}"));
                }
                Start::Full(_) => {}
            }
        }
        if !targets.is_empty()
            && let Err(cause) = self.connect(pod, targets).await?
        {
            return failed(Hop::Peer, cause);
        }
        if let Err(cause) = self.connect_from_others(addresses).await {
            return failed(Hop::Inbound, cause);
        }
        if !self.resolves {
            return Ok(Ok(()));
        }
        let host = format!("kubernetes.default.svc.{}", desired.settings.dns_domain);
        let question = ResolveInProbe {
            name: pod.name.clone(),
            host: host.clone(),
            ipv6: service.is_ipv6(),
        };
        match self.fleet.agent(node.id()).call(question).await? {
            Ok(found) if found.contains(&service) => Ok(Ok(())),
            Ok(_) => failed(Hop::Name, format!("{host} does not lead to {service}")),
            Err(cause) => failed(Hop::Name, format!("{host}: {cause}")),
        }
    }

    /// From other nodes of the run, as the API server and NodePorts do. Policies may forbid that on purpose.
    async fn connect_from_others(&self, addresses: &[IpAddr]) -> Result<(), String> {
        let desired = self.desired;
        let is_open = desired.settings.has_default_network()
            && !desired.enabled_addons().any(|it| it.network_policy);
        let Some(&ip) = addresses.first().filter(|_| is_open) else {
            return Ok(());
        };
        let init_node = desired.init_node().map(|it| it.id());
        let is_routed = |other: &&Node| {
            other.id() != self.node.id() && (other.worked() || Some(other.id()) == init_node)
        };
        let mut failures = Vec::new();
        for other in desired.selected().filter(is_routed).take(PEERS) {
            let targets = vec![SocketAddr::new(ip, PROBE_PORT).to_string()];
            match self
                .fleet
                .agent(other.id())
                .call(kbundle_protocol::TryConnect { targets })
                .await
            {
                Ok(unreached) if unreached.is_empty() => return Ok(()),
                Ok(unreached) => failures.extend(
                    unreached
                        .values()
                        .map(|cause| format!("{} to {ip}: {cause}", other.name)),
                ),
                // That host's own steps report it.
                Err(_) => {}
            }
        }
        if failures.is_empty() {
            Ok(())
        } else {
            Err(failures.join("; "))
        }
    }

    /// A second pod, for when CoreDNS has none on another node. In a new cluster the others' probes reach this node instead.
    async fn helper<'p>(&'p self, started: Option<Pod<'p>>) -> Result<Option<Pod<'p>>> {
        let is_sound = |other: &&Node| {
            let receipt = &other.facts().receipt;
            // With another bundle it may lack this pause image.
            let is_alike = receipt.proven && receipt.bundle == self.node.facts().receipt.bundle;
            other.id() != self.node.id() && other.config().managed && other.worked() && is_alike
        };
        match (started, self.desired.nodes.iter().find(is_sound)) {
            (None, Some(other)) => Pod::new(self, other).map(Some),
            (started, _) => Ok(started),
        }
    }

    async fn connect(&self, pod: &Pod<'_>, targets: Vec<SocketAddr>) -> Result<Result<(), String>> {
        self.fleet
            .agent(self.node.id())
            .call(ConnectFromProbe {
                name: pod.name.clone(),
                targets,
            })
            .await
    }

    /// What the cluster and the host say about a hop that failed. What cannot be read is left out.
    async fn clues(&self, hop: Hop, pod: &Pod<'_>) -> String {
        let agent = self.fleet.agent(self.node.id());
        let mut lines = Vec::new();
        if hop == Hop::Start {
            lines.extend(pod.last_warning().await);
            let unready = self.object().await.ok().filter(|it| !it.is_ready());
            lines.extend(unready.map(|it| format!("the node is not ready: {}", it.readiness())));
            let journal = agent.journal("containerd.service").await;
            let complaint = journal.lines().rfind(|line| {
                line.contains("level=error") || line.contains("failed to load plugin")
            });
            lines.extend(complaint.map(|line| format!("containerd: {line}")));
        }
        if [Hop::Start, Hop::Address].contains(&hop) && self.desired.settings.has_default_network()
        {
            let first = agent
                .call(FirstCniConfig {
                    directory: self.node.runtime.cni_config.clone(),
                })
                .await;
            let foreign = first
                .ok()
                .flatten()
                .filter(|path| !path.ends_with(paths::POD_NETWORK_CONFIG));
            lines.extend(foreign.map(|path| {
                format!(
                    "the runtime uses {}, which is not kbundle's",
                    path.display()
                )
            }));
        }
        if hop == Hop::KubeProxy {
            let logs = agent.pod_logs(&[NAME]).await;
            lines.extend(logs.lines().last().map(str::to_owned));
        }
        lines.iter().map(|line| format!("\n{line}")).collect()
    }
}

/// A failed hop is the inner error, as the next attempt may pass it.
type Attempt = Result<Result<(), Failure>>;

fn failed(hop: Hop, cause: impl fmt::Display) -> Attempt {
    Ok(Err(Failure::new(hop, cause)))
}
