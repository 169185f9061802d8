//! `reset`: returns hosts to how kbundle found them. It needs no working cluster.

use std::time::Duration;

use anyhow::Result;
use kbundle_manifests::inventory::Role;
use kbundle_planner::{
    Problem,
    checks::cluster::check_confirmation,
    kube::etcd::Voter,
    model::{identity, membership},
    plan::{
        Step, StepId,
        reset::{Task, harm, identify, plan},
    },
};

use super::teardown::erase;
use crate::{
    fleet::Access,
    kube::{self, quorum},
    operator::Error,
    runner::{Executor, Operation, Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
};

/// Returns the selected hosts to how kbundle found them.
/// `confirmed` is the cluster's name as the operator gave it. A dry run needs none.
pub async fn reset(
    access: &Access<'_>,
    confirmed: Option<&str>,
    control: RunOptions,
) -> Result<Report, Error> {
    with_hosts(access, !control.dry_run, async |session| {
        run(session, confirmed, control).await
    })
    .await
}

async fn run(
    session: &Session<'_>,
    confirmed: Option<&str>,
    control: RunOptions,
) -> Result<Report, Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let (cluster, mut problems) = identify(&fleet.hosts, inventory);
    problems.extend(unregistered(session).await);
    problems.extend(check_confirmation(confirmed, &cluster));
    session.refuse(problems)?;

    let is_left_out = |host| !session.access.selection.includes(host, None);
    let others_may_vote = fleet
        .absent
        .iter()
        .any(|absent| absent.host.role == Role::ControlPlane && is_left_out(absent.host))
        || fleet
            .hosts
            .iter()
            .any(|host| !host.selected && membership::ca_of(host).is_some());
    let voters = session.look(living_voters(session)).await?;
    session.refuse(harm(&fleet.hosts, voters.as_deref(), others_may_vote))?;

    let plan = plan(&fleet.hosts, inventory, &voters.unwrap_or_default());
    let run_info = RunInfo {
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
    let mut report = run_plan(session, control, run_info, &plan, &Resetter(session)).await?;
    report.note_unreachable(fleet);
    Ok(report)
}

/// A reset needs no cluster, but asks one that serves whether these hosts are its own.
async fn unregistered(session: &Session<'_>) -> Vec<Problem> {
    let nodes = match session.api.wait_until_ready(Duration::ZERO).await {
        Ok(_) => kube::nodes(&session.api).await.unwrap_or_default(),
        Err(_) => Vec::new(),
    };
    identity::unregistered(&session.fleet.hosts, &nodes)
}

/// `None` when the cluster does not serve, or has no etcd to ask.
async fn living_voters(session: &Session<'_>) -> Option<Vec<Voter>> {
    session.api.wait_until_ready(Duration::ZERO).await.ok()?;
    quorum::voters(&session.api).await.ok()
}

struct Resetter<'a>(&'a Session<'a>);

impl Executor<Task> for Resetter<'_> {
    fn operation<'s>(&'s self, _: StepId, step: &'s Step<Task>) -> Operation<'s> {
        Operation::new(
            "reset",
            "return it to how kbundle found it",
            erase(self.0, step.task.host),
        )
    }
}
