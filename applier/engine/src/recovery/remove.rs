//! `remove`: takes nodes out of a cluster that goes on. The Node goes last, so it shows a later run what is left to do.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use kbundle_manifests::inventory::{Host, Inventory};
use kbundle_protocol::{Probe, Receipt};

use super::{
    erase, name_of, refuse,
    reroute::{self, Reroute},
};
use crate::cluster::quorum::{self, Voter};
use crate::{
    Access, Control, Event, Problem, Report, Stop,
    cluster::{self, ClusterState, drain, etcd, objects::KubeNode},
    fleet::Observed,
    session::{Session, with_hosts},
    site::KUBELET_PORT,
    steps::{Limit, Occasion, Performer, Plan, Step, StepId, Work, conduct},
};

pub struct Removal {
    /// Nodes' names or addresses.
    pub names: Vec<String>,
    pub drain: bool,
    pub control: Control,
}

/// All that there is of a node. Any part may be gone already.
#[derive(Debug)]
pub(super) struct Target<'a> {
    pub name: String,
    pub object: Option<&'a KubeNode>,
    pub members: Vec<&'a etcd::Member>,
    pub listed: Option<&'a Host>,
    /// Its place in the fleet, if it answered.
    pub reached: Option<usize>,
    /// What kbundle installed for this cluster is on it.
    pub needs_cleaning: bool,
}

enum Task<'a> {
    Drain(&'a Target<'a>),
    Reroute(&'a Reroute),
    LeaveEtcd(&'a Target<'a>),
    Clean(&'a Target<'a>, usize),
    DeleteNode(&'a Target<'a>),
}

pub async fn remove(access: &Access<'_>, removal: &Removal) -> Result<Report, Stop> {
    with_hosts(access, !removal.control.dry_run, async |session| {
        run(session, removal).await
    })
    .await
}

async fn run(session: &Session<'_>, removal: &Removal) -> Result<Report, Stop> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let cluster = session.cluster().await?;
    let (mut targets, mut problems) = (Vec::<Target>::new(), Vec::new());
    for who in &removal.names {
        match Target::find(who, inventory, &fleet.hosts, &cluster) {
            Ok(target) if targets.iter().any(|other| other.name == target.name) => {}
            Ok(target) => targets.push(target),
            Err(problem) => problems.push(problem),
        }
    }
    let mut voters = Vec::new();
    if targets.iter().any(|target| !target.members.is_empty()) {
        voters = session
            .guard(async { Ok(quorum::voters(&session.api).await?) })
            .await?;
    }
    targets
        .iter()
        .filter_map(|target| target.reached)
        .for_each(|host| session.api.forget(host));
    problems.extend(harm(
        &targets,
        &cluster,
        &voters,
        session.api.current().is_some(),
    ));
    refuse(session, problems)?;
    // etcd can spare a healthy member only once it no longer counts the dead ones.
    targets.sort_by_key(|target| {
        voters.iter().any(|voter| {
            voter.healthy
                && target
                    .members
                    .iter()
                    .any(|member| member.id == voter.member.id)
        })
    });

    let (reroutes, drained) = session
        .guard(async {
            let drained = if removal.drain {
                with_a_kubelet(session, &targets).await?
            } else {
                Vec::new()
            };
            Ok((reroutes(session, &targets, &cluster).await?, drained))
        })
        .await?;
    let mut plan = plan(&targets, &drained, &reroutes);
    plan.warnings = warnings(&targets, &reroutes, &cluster);
    // A host that is cleaned keeps no record.
    let hosts = targets.iter().map(|target| (target.name.clone(), None));
    let occasion = Occasion {
        command: "remove",
        cluster: cluster.config["clusterName"]
            .as_str()
            .unwrap_or_default()
            .to_owned(),
        bundle: None,
        inputs: String::new(),
        hosts: hosts
            .chain(reroutes.iter().map(|it| (it.name.clone(), Some(it.index))))
            .collect(),
    };
    conduct(
        session,
        removal.control,
        occasion,
        &plan,
        &Remover {
            session,
            targets: &targets,
            drained: &drained,
        },
    )
    .await
}

fn listed_ips(host: &Host) -> impl Iterator<Item = IpAddr> {
    let address = host
        .address
        .as_ref()
        .and_then(|address| address.host.parse().ok());
    host.node_ips.iter().copied().chain(address)
}

impl<'a> Target<'a> {
    pub fn find(
        who: &str,
        inventory: &'a Inventory,
        hosts: &'a [Observed],
        cluster: &'a ClusterState,
    ) -> Result<Self, Problem> {
        let who = &who.to_lowercase();
        let address = who.parse::<IpAddr>().ok();
        let is_called = |host: &Host| {
            host.label().eq_ignore_ascii_case(who)
                || host
                    .address
                    .as_ref()
                    .is_some_and(|it| it.host.eq_ignore_ascii_case(who))
        };
        let at_address = cluster
            .nodes
            .iter()
            .find(|node| address.is_some_and(|ip| node.ips().contains(&ip)));
        let given = cluster
            .node(who)
            .or(at_address)
            .map(|node| node.metadata.name.clone());
        let reached = match &given {
            Some(name) => hosts
                .iter()
                .position(|host| name_of(host, inventory) == *name),
            None => hosts
                .iter()
                .position(|host| name_of(host, inventory) == *who || is_called(&host.host)),
        };
        let observed = reached.map(|index| &hosts[index]);
        let listed = observed
            .map(|it| &it.host)
            .or_else(|| inventory.hosts.iter().find(|host| is_called(host)));
        let name = given
            .or_else(|| observed.map(|host| name_of(host, inventory)))
            .or_else(|| Some(listed?.name.as_ref()?.to_string()))
            .unwrap_or_else(|| who.clone());
        let object = cluster.node(&name);

        let needs_cleaning = observed.is_some_and(
            |Observed {
                 facts, selected, ..
             }| {
                let is_here = match &facts.kubernetes.ca {
                    Some(ca) => {
                        cluster::same_ca(ca, &cluster.ca) && facts.receipt.membership.is_some()
                    }
                    None => facts.receipt != Receipt::default(),
                };
                *selected && is_here
            },
        );
        let mut ips: Vec<_> = object.map(KubeNode::ips).unwrap_or_default();
        let listed = listed.or_else(|| {
            let is_it = |host: &&Host| {
                host.name.as_ref().map_or_else(
                    || listed_ips(host).any(|ip| ips.contains(&ip)),
                    |own| own.as_str() == name,
                )
            };
            inventory.hosts.iter().find(is_it)
        });
        if ips.is_empty() {
            ips.extend(
                address
                    .into_iter()
                    .chain(listed.into_iter().flat_map(listed_ips)),
            );
            ips.extend(
                observed
                    .into_iter()
                    .flat_map(|host| &host.facts.addresses)
                    .map(|own| own.address.addr()),
            );
        }
        // Another node may have been given a dead one's address.
        let is_its = |member: &&etcd::Member| {
            member.name == name
                || (cluster.node(&member.name).is_none()
                    && member.ips().any(|ip| ips.contains(&ip)))
        };
        let members: Vec<_> = cluster.etcd.iter().flatten().filter(is_its).collect();

        if listed.is_some_and(|host| !host.managed) {
            let remedy = "adopt it first; or take it out of the inventory, and kbundle removes it from the cluster without touching the host";
            return Err(Problem::new("not-managed", "it has managed = false", remedy).on(name));
        } else if listed.is_none() && object.is_none() && members.is_empty() {
            let names: Vec<_> = cluster
                .nodes
                .iter()
                .map(|node| &*node.metadata.name)
                .collect();
            let cause = format!("neither the cluster nor the inventory has a node {who}");
            return Err(Problem::new(
                "unknown-node",
                cause,
                format!("name one of these: {}", names.join(", ")),
            ));
        }
        Ok(Self {
            name,
            object,
            members,
            listed,
            reached,
            needs_cleaning,
        })
    }
}

fn member_ids<'a>(targets: &'a [Target]) -> Vec<&'a str> {
    targets
        .iter()
        .flat_map(|target| &target.members)
        .map(|member| &*member.id)
        .collect()
}

fn stays(node: &KubeNode, targets: &[Target]) -> bool {
    !targets
        .iter()
        .any(|target| target.name == node.metadata.name)
}

/// Why the cluster cannot do without these nodes.
pub(super) fn harm(
    targets: &[Target],
    cluster: &ClusterState,
    voters: &[Voter],
    another_answers: bool,
) -> Option<Problem> {
    let is_endpoint = |ip: &IpAddr| {
        cluster.server.starts_with(&format!(
            "https://{}",
            SocketAddr::new(*ip, 0).to_string().trim_end_matches('0')
        ))
    };
    let holds_endpoint = |target: &&Target| {
        target
            .object
            .is_some_and(|node| node.ips().iter().any(is_endpoint))
    };
    if !cluster
        .nodes
        .iter()
        .any(|node| node.is_control_plane() && stays(node, targets))
    {
        let remedy =
            "add another with `kbundle apply` first; to end the cluster, use `kbundle reset`";
        Some(Problem::new(
            "last-control-plane",
            "the cluster would have no control plane left",
            remedy,
        ))
    } else if let Some(target) = targets.iter().find(holds_endpoint) {
        let cause = format!(
            "every node reaches the API at its address, {}",
            cluster.server
        );
        let remedy =
            "first give the cluster an endpoint that outlives it: a name, or a load balancer";
        Some(Problem::new("endpoint", cause, remedy).on(&target.name))
    } else if let Some(cause) = quorum::loss(voters, &member_ids(targets)) {
        Some(Problem::new(
            "quorum",
            cause,
            "bring those up, or remove them first",
        ))
    } else {
        let cause = "none of the control planes that stay answered";
        (!another_answers).then(|| {
            Problem::new(
                "no-cluster",
                cause,
                "list one in the inventory, and bring it up",
            )
        })
    }
}

/// Those that can end their pods. A Node stays Ready for a while after its host has died.
async fn with_a_kubelet<'a>(
    session: &Session<'_>,
    targets: &'a [Target<'a>],
) -> Result<Vec<&'a str>> {
    let kubelet = |target: &Target| {
        let ip = *target
            .object
            .filter(|object| object.is_ready())?
            .ips()
            .first()?;
        Some(SocketAddr::new(ip, KUBELET_PORT).to_string())
    };
    let probe = Probe {
        targets: targets.iter().filter_map(kubelet).collect(),
    };
    let silent = session.api.agent()?.call(probe).await?;
    let answers =
        |target: &&Target| kubelet(target).is_some_and(|address| !silent.contains_key(&address));
    Ok(targets
        .iter()
        .filter(answers)
        .map(|target| &*target.name)
        .collect())
}

async fn reroutes(
    session: &Session<'_>,
    targets: &[Target<'_>],
    cluster: &ClusterState,
) -> Result<Vec<Reroute>> {
    if targets.iter().all(|target| target.object.is_none()) {
        return Ok(Vec::new());
    }
    let mut after = cluster.clone();
    after.nodes.retain(|node| stays(node, targets));
    // Selected control planes would count as about to join.
    let unselected = |host: &Observed| Observed {
        selected: false,
        ..host.clone()
    };
    let hosts: Vec<_> = session.fleet.hosts.iter().map(unselected).collect();
    let mut reroutes = reroute::work_out(session, &hosts, &after).await?;
    reroutes.retain(|it| after.node(&it.name).is_some());
    Ok(reroutes)
}

fn plan<'a>(
    targets: &'a [Target<'a>],
    drained: &[&str],
    reroutes: &'a [Reroute],
) -> Plan<Task<'a>> {
    let mut plan = Plan::default();
    let to_drain = targets
        .iter()
        .filter(|target| drained.contains(&&*target.name));
    let drains: Vec<_> = to_drain
        .map(|target| Some(plan.add(Task::Drain(target), [])))
        .collect();
    let changed = reroutes
        .iter()
        .filter(|it| it.vip.is_some() || it.routes.is_some());
    let rerouted: Vec<_> = changed
        .map(|it| plan.add(Task::Reroute(it), drains.clone()))
        .collect();
    let mut last = None;
    for target in targets {
        let tasks = [
            (!target.members.is_empty()).then_some(Task::LeaveEtcd(target)),
            target
                .reached
                .filter(|_| target.needs_cleaning)
                .map(|host| Task::Clean(target, host)),
            target.object.map(|_| Task::DeleteNode(target)),
        ];
        for task in tasks.into_iter().flatten() {
            let step = plan.add(task, drains.iter().copied().chain([last]));
            if last.replace(step).is_none() {
                plan.steps[step].after = rerouted.clone();
            }
        }
    }
    for step in &mut plan.steps {
        step.disruptive = !matches!(step.task, Task::Reroute(_));
        if let Task::DeleteNode(target) = step.task
            && !drained.contains(&&*target.name)
        {
            step.details.push(
                "it is not drained: its pods are deleted whatever their disruption budgets say"
                    .to_owned(),
            );
        }
    }
    plan
}

fn warnings(targets: &[Target], reroutes: &[Reroute], cluster: &ClusterState) -> Vec<String> {
    let mut warnings = Vec::new();
    for Target {
        name,
        listed,
        reached,
        ..
    } in targets
    {
        if reached.is_none() {
            warnings.push(format!(
                "{name} was not reached, so it is not cleaned: keep it off, or when it is back, list it and remove it again"
            ));
        }
        if listed.is_some() {
            warnings.push(format!(
                "take {name} out of the inventory, or the next `kbundle apply` joins it again"
            ));
        }
    }
    let is_missed = |node: &&KubeNode| {
        stays(node, targets) && !reroutes.iter().any(|it| it.name == node.metadata.name)
    };
    let missed: Vec<_> = cluster
        .nodes
        .iter()
        .filter(is_missed)
        .map(|node| &*node.metadata.name)
        .collect();
    if !missed.is_empty() && targets.iter().any(|target| target.object.is_some()) {
        warnings.push(format!(
            "this run does not update the VIP and the pod routes of {}: the next `kbundle apply` that includes them does",
            missed.join(", ")
        ));
    }
    warnings
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        Some(match self {
            Self::Reroute(reroute) => reroute.name.clone(),
            Self::Drain(target)
            | Self::LeaveEtcd(target)
            | Self::Clean(target, _)
            | Self::DeleteNode(target) => target.name.clone(),
        })
    }

    fn describe(&self) -> (&'static str, String) {
        let (name, title) = match self {
            Self::Drain(_) => ("drain", "cordon it and evict its pods"),
            Self::Reroute(Reroute { vip: None, .. }) => ("reroute", "update its pod routes"),
            Self::Reroute(Reroute { routes: None, .. }) => ("reroute", "update its VIP"),
            Self::Reroute(_) => ("reroute", "update its VIP and pod routes"),
            Self::LeaveEtcd(_) => ("leave-etcd", "take its member out of etcd"),
            Self::Clean(..) => ("reset", "return it to how kbundle found it"),
            Self::DeleteNode(_) => ("delete-node", "delete its Node"),
        };
        (name, title.to_owned())
    }

    fn limit(&self) -> Option<Limit> {
        matches!(self, Self::Reroute(_)).then_some(Limit::Join)
    }
}

struct Remover<'a> {
    session: &'a Session<'a>,
    targets: &'a [Target<'a>],
    drained: &'a [&'a str],
}

impl Remover<'_> {
    async fn leave_etcd(&self, target: &Target<'_>) -> Result<()> {
        let (api, leaving) = (&self.session.api, member_ids(self.targets));
        // A member may have failed during the drain.
        let voters = quorum::voters(api).await?;
        if let Some(loss) = quorum::loss(&voters, &leaving) {
            bail!(loss);
        }
        if let Err(error) = quorum::move_leadership(api, &voters, &leaving).await {
            let warning = format!(
                "etcd did not hand its leadership over, and will hold an election: {error:#}"
            );
            self.session.access.operator.show(Event::Warning(&warning));
        }
        for member in &target.members {
            etcd::remove(api, member).await?;
        }
        Ok(())
    }
}

impl<'a> Performer<Task<'a>> for Remover<'a> {
    async fn perform(&self, _: StepId, step: &Step<Task<'a>>) -> Result<()> {
        let Session {
            api, fleet, access, ..
        } = self.session;
        match step.task {
            Task::Drain(target) => {
                // Or its pods could move to the next to go.
                for name in self.drained {
                    drain::cordon(api, name).await?;
                }
                let drained =
                    drain::drain(api, &target.name, access.inventory.upgrade.drain_timeout).await;
                if drained
                    .as_ref()
                    .is_err_and(|error| error.is::<drain::Stuck>())
                {
                    // Nothing is removed, so they all stay in service.
                    for name in self.drained {
                        drain::uncordon(api, name).await?;
                    }
                }
                drained
            }
            Task::Reroute(reroute) => reroute.perform(fleet).await,
            Task::LeaveEtcd(target) => self.leave_etcd(target).await,
            Task::Clean(_, host) => erase(self.session, host).await,
            Task::DeleteNode(target) => cluster::delete_node(api, &target.name).await,
        }
    }

    fn remedy(&self, task: &Task<'a>, error: &anyhow::Error) -> Option<&'static str> {
        match task {
            Task::Drain(_) if error.is::<drain::Stuck>() => Some(
                "make room for them or relax their disruption budgets, then run the same command again; --no-drain ends them regardless",
            ),
            Task::Reroute(_) => Some("put that right, then run `kbundle apply`"),
            Task::Clean(..) => Some(
                "put that right, then run the same command again; with --exclude, the host is left as it is",
            ),
            _ => None,
        }
    }
}
