//! `reset`: returns hosts to how kbundle found them. It needs no working cluster.

use std::time::Duration;

use anyhow::Result;
use kbundle_manifests::inventory::{Inventory, Role};

use super::{check_confirmation, erase, erasures, name_of, refuse};
use crate::cluster::quorum::{self, Voter};
use crate::{
    Access, Control, Problem, Report, Stop, cluster, identity,
    observed::Observed,
    session::{Session, with_hosts},
    steps::{Limit, Occasion, Performer, Plan, Step, StepId, Work, conduct},
};

struct Task {
    host: usize,
    name: String,
}

/// `confirmed` is the cluster's name as the operator gave it. A dry run needs none.
pub async fn reset(
    access: &Access<'_>,
    confirmed: Option<&str>,
    control: Control,
) -> Result<Report, Stop> {
    with_hosts(access, !control.dry_run, async |session| {
        run(session, confirmed, control).await
    })
    .await
}

async fn run(
    session: &Session<'_>,
    confirmed: Option<&str>,
    control: Control,
) -> Result<Report, Stop> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let (cluster, mut problems) = identify(&fleet.hosts, inventory);
    problems.extend(unregistered(session).await);
    problems.extend(check_confirmation(confirmed, &cluster));
    refuse(session, problems)?;

    let is_left_out = |host| !session.access.selection.includes(host, None);
    let others_may_vote = fleet
        .absent
        .iter()
        .any(|absent| absent.host.role == Role::ControlPlane && is_left_out(absent.host))
        || fleet
            .hosts
            .iter()
            .any(|host| !host.selected && cluster::ca_of(host).is_some());
    let voters = session.look(living_voters(session)).await?;
    refuse(
        session,
        harm(&fleet.hosts, voters.as_deref(), others_may_vote),
    )?;

    let mut plan = Plan::default();
    for (host, observed) in fleet
        .hosts
        .iter()
        .enumerate()
        .filter(|(_, host)| host.selected)
    {
        let step = plan.add(
            Task {
                host,
                name: name_of(observed, inventory),
            },
            [],
        );
        plan.steps[step].disruptive = true;
        plan.steps[step].details = erasures(observed, inventory);
    }
    let goes_on = voters
        .iter()
        .flatten()
        .any(|voter| voter.healthy && !is_reset(voter, &fleet.hosts));
    if goes_on
        && fleet
            .hosts
            .iter()
            .any(|host| host.selected && cluster::ca_of(host).is_some())
    {
        let warning = "the cluster goes on, and is not told: `kbundle remove` takes these nodes out of it, and `kbundle apply` joins them again";
        plan.warnings.push(warning.to_owned());
    }
    let occasion = Occasion {
        command: "reset",
        cluster,
        from: Vec::new(),
        to: None,
        inputs: String::new(),
        // A record of the run would be something of kbundle's.
        hosts: plan
            .steps
            .iter()
            .map(|step| (step.task.name.clone(), None))
            .collect(),
    };
    let mut report = conduct(session, control, occasion, &plan, &Resetter(session)).await?;
    report
        .failures
        .splice(..0, Problem::merged(fleet.unreachable()));
    Ok(report)
}

/// The cluster's name, and a problem for each selected host that kbundle did not bring into it.
fn identify(hosts: &[Observed], inventory: &Inventory) -> (String, Vec<Problem>) {
    let control_planes = hosts
        .iter()
        .filter(|host| host.host.role == Role::ControlPlane);
    let joined = control_planes
        .chain(hosts)
        .find_map(|host| host.facts.receipt.membership.as_ref());
    let listed = inventory.cluster.name.as_ref().map(|name| name.as_str());
    let name = listed
        .or(joined.map(|it| &*it.cluster))
        .unwrap_or("kubernetes");
    let is_anothers = |host: &&Observed| {
        host.selected
            && host.facts.receipt.membership.is_none()
            && host.facts.kubernetes.kubelet_kubeconfig
    };
    let problem = |host| {
        let remedy = "leave it out with --exclude, or set managed = false for it";
        Problem::new(
            "not-managed",
            "it is in a cluster, and kbundle did not put it there",
            remedy,
        )
        .on(name_of(host, inventory))
    };
    (
        name.to_owned(),
        hosts.iter().filter(is_anothers).map(problem).collect(),
    )
}

/// A reset needs no cluster, but asks one that serves whether these hosts are its own.
async fn unregistered(session: &Session<'_>) -> Vec<Problem> {
    let nodes = match session.api.wait_until_ready(Duration::ZERO).await {
        Ok(_) => cluster::nodes(&session.api).await.unwrap_or_default(),
        Err(_) => Vec::new(),
    };
    identity::unregistered(&session.fleet.hosts, &nodes)
}

/// `None` when the cluster does not serve, or has no etcd to ask.
async fn living_voters(session: &Session<'_>) -> Option<Vec<Voter>> {
    session.api.wait_until_ready(Duration::ZERO).await.ok()?;
    quorum::voters(&session.api).await.ok()
}

fn is_reset(voter: &Voter, hosts: &[Observed]) -> bool {
    let mut addresses = hosts
        .iter()
        .filter(|host| host.selected)
        .flat_map(|host| &host.facts.addresses);
    addresses.any(|own| voter.member.is_at(own.address.addr()))
}

/// A reset takes no member out of etcd, so those that stay need a majority of all. Ending the whole cluster is no harm.
pub(super) fn harm(
    hosts: &[Observed],
    voters: Option<&[Voter]>,
    others_may_vote: bool,
) -> Option<Problem> {
    let cause = match voters {
        Some(voters) => {
            let (going, staying): (Vec<_>, Vec<_>) = voters.iter().partition(|voter| is_reset(voter, hosts));
            let healthy = staying.iter().filter(|voter| voter.healthy).count();
            let ends_all = healthy == 0 && (staying.is_empty() || !others_may_vote);
            if going.is_empty() || ends_all || quorum::has_majority(healthy, voters.len()) {
                return None;
            }
            format!("etcd would lose its quorum: {healthy} of its {} members would be healthy", voters.len())
        }
        None if others_may_vote && hosts.iter().any(|host| host.selected && host.facts.kubernetes.api_server.is_some()) => {
            "the cluster does not answer, and the other control planes may need these to regain their quorum".to_owned()
        }
        None => return None,
    };
    let remedy = "take control planes out of a cluster with `kbundle remove`; to end the cluster, reset all of them";
    Some(Problem::new("quorum", cause, remedy))
}

impl Work for Task {
    fn host(&self) -> Option<String> {
        Some(self.name.clone())
    }

    fn describe(&self) -> (&'static str, String) {
        ("reset", "return it to how kbundle found it".to_owned())
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}

struct Resetter<'a>(&'a Session<'a>);

impl Performer<Task> for Resetter<'_> {
    async fn perform(&self, _: StepId, step: &Step<Task>) -> Result<()> {
        erase(self.0, step.task.host).await
    }
}
