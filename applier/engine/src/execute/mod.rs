//! Runs a plan: every step as soon as what it waits for has ended and its limit has room.

mod credentials;
mod deliver;
mod dns;
mod enter;
mod kubeadm;
mod nodes;

use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream::FuturesUnordered};
use kbundle_bundles::Bundle;
use kbundle_protocol::{Configure, Import, Install};

use crate::{
    Event, Operator, Problem,
    access::{Agent, Disconnected},
    cluster::api::Api,
    fleet::Fleet,
    interrupt::Interrupts,
    plan::{Action, ClusterAction, Limit, Plan, Step, StepId, Task},
    site::{Node, Site},
    survey::Surveyed,
};

/// How long Ctrl-C waits for credentials to be revoked.
const LAST_WORDS: Duration = Duration::from_secs(15);

pub struct Run<'a> {
    site: &'a Site<'a>,
    fleet: &'a Fleet<'a>,
    api: &'a Api<'a>,
    bundle: &'a Bundle,
    operator: &'a Operator,
    verbosity: u8,
    credentials: credentials::Credentials,
    /// The Nodes once all have joined, read once for every host's routes.
    joined: tokio::sync::OnceCell<Vec<crate::cluster::objects::KubeNode>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    Running,
    Done,
    /// It failed, or a step that it needs did.
    Lost,
}

impl<'a> Run<'a> {
    pub fn new(
        site: &'a Site<'a>,
        fleet: &'a Fleet<'a>,
        api: &'a Api<'a>,
        bundle: &'a Bundle,
        operator: &'a Operator,
        verbosity: u8,
    ) -> Self {
        Self {
            site,
            fleet,
            api,
            bundle,
            operator,
            verbosity,
            credentials: Default::default(),
            joined: Default::default(),
        }
    }

    /// Returns the failures. Ctrl-C is one.
    pub async fn execute(&self, plan: &Plan<'a>, interrupts: &mut Interrupts) -> Vec<Problem> {
        let mut failures = Vec::new();
        if interrupts
            .race(self.schedule(plan, &mut failures))
            .await
            .is_none()
        {
            self.operator.show(Event::Note("Interrupted: stopping"));
            failures.push(Problem::new(
                "interrupted",
                "the run was stopped part-way",
                "run the same command again: it resumes",
            ));
            if self.credentials.were_made() {
                let revoke = tokio::time::timeout(LAST_WORDS, credentials::revoke(self));
                let revoked = matches!(interrupts.race(revoke).await, Some(Ok(Ok(()))));
                failures.extend((!revoked).then(credentials::left_behind));
            }
        }
        failures
    }

    async fn schedule(&self, plan: &Plan<'a>, failures: &mut Vec<Problem>) {
        let mut states = vec![State::Waiting; plan.steps.len()];
        let mut in_use: Vec<Limit> = Vec::new();
        let mut disruption_failed = false;
        let mut running = FuturesUnordered::new();
        loop {
            for (id, step) in plan.steps.iter().enumerate() {
                if states[id] != State::Waiting {
                    continue;
                }
                let has_ended = |id: &StepId| matches!(states[*id], State::Done | State::Lost);
                let has_room = |limit: Limit| {
                    in_use.iter().filter(|&&used| used == limit).count() < limit.capacity()
                };
                // A change that broke one working node is not tried on the next.
                if step.needs.iter().any(|&need| states[need] == State::Lost)
                    || (step.disruptive && disruption_failed)
                {
                    states[id] = State::Lost;
                    self.operator.show(Event::Skipped(id));
                } else if step.needs.iter().chain(&step.after).all(has_ended)
                    && limit(step).is_none_or(has_room)
                {
                    states[id] = State::Running;
                    in_use.extend(limit(step));
                    self.operator.show(Event::Started(id));
                    running.push(async move { (id, self.perform(id, step).await) });
                }
            }
            let Some((id, result)) = running.next().await else {
                return;
            };
            let step = &plan.steps[id];
            if let Some(place) = in_use.iter().position(|&used| Some(used) == limit(step)) {
                in_use.swap_remove(place);
            }
            match result {
                Ok(()) => {
                    states[id] = State::Done;
                    self.operator.show(Event::Finished(id));
                }
                Err(error) => {
                    states[id] = State::Lost;
                    disruption_failed |= step.disruptive;
                    self.operator.show(Event::Failed(id));
                    failures.push(explain(&step.task, &error));
                }
            }
        }
    }

    async fn perform(&self, id: StepId, step: &Step<'a>) -> Result<()> {
        let (host, action) = match step.task {
            Task::OnHost(host, action) => (host, action),
            Task::OnCluster(ClusterAction::IssueToken) => {
                return credentials::token(self).await.map(drop);
            }
            Task::OnCluster(ClusterAction::UploadCertificates) => {
                return credentials::certificate_key(self).await.map(drop);
            }
            Task::OnCluster(ClusterAction::Revoke) => return credentials::revoke(self).await,
            Task::OnCluster(ClusterAction::SetCorefile) => {
                return dns::configure(self, false).await;
            }
            Task::OnCluster(ClusterAction::AwaitDns) => return dns::await_ready(self).await,
        };
        let (node, agent) = (host.node, self.agent(host.node));
        match action {
            Action::Deliver => deliver::deliver(self, id, host).await,
            Action::Install => {
                let install = Install {
                    bundle: self.bundle.id(),
                    blobs: host.artifacts.blobs(),
                    generation: host.artifacts.generation.clone(),
                };
                agent.send(install, &[], time_for(host)).await
            }
            Action::Configure(part) => {
                agent.call(Configure { part: part.clone() }).await?;
                if step.disruptive {
                    nodes::await_restart(self, node).await
                } else {
                    Ok(())
                }
            }
            Action::Import => match host.artifacts.images.clone() {
                Some(set) => agent.send(Import { set }, &[], time_for(host)).await,
                None => Ok(()),
            },
            Action::PrepareInit => enter::prepare_init(self, node).await,
            Action::Init => enter::init(self, node).await,
            Action::Forget => enter::forget(self, node).await,
            Action::PrepareControlPlane => enter::prepare_control_plane(self, node).await,
            Action::JoinEtcd => enter::join_etcd(self, node).await,
            Action::FinishControlPlane => enter::finish_control_plane(self, node).await,
            Action::JoinWorker => enter::join_worker(self, node).await,
            Action::Mark => nodes::mark(self, node).await,
            Action::PodNetwork => nodes::pod_network(self, node).await,
            Action::PodRoutes => nodes::pod_routes(self, node).await,
            Action::AwaitKubelet => nodes::await_restart(self, node).await,
            Action::AwaitReady => nodes::await_ready(self, node).await,
        }
    }

    fn agent(&self, node: &Node) -> &'a Agent {
        self.fleet.agent(node.index)
    }
}

fn limit(step: &Step) -> Option<Limit> {
    if step.disruptive {
        Some(Limit::Disruption)
    } else {
        step.task.limit()
    }
}

/// For work that grows with the host's share of the bundle: ten minutes, and a second for each megabyte.
fn time_for(host: &Surveyed) -> Duration {
    Duration::from_secs(
        600 + (host
            .artifacts
            .blobs()
            .iter()
            .map(|blob| blob.size)
            .sum::<u64>()
            >> 20),
    )
}

fn explain(task: &Task, error: &anyhow::Error) -> Problem {
    let cause = format!("{error:#}");
    let remedy = match task {
        _ if error.is::<Disconnected>() => {
            "bring the host or the network back, then run the same command again: it resumes"
        }
        _ if cause.to_lowercase().contains("no space left") => {
            "free some space on the host, then run the same command again"
        }
        _ if cause.contains("ImagePull") => {
            "copy the bundle's images to the site's registry with `kbundle push`, and check [registry] in the inventory"
        }
        _ if cause.contains("discarded") => {
            "run the same command again; if this recurs, run `kbundle verify` and check the host's disk"
        }
        Task::OnCluster(ClusterAction::Revoke) => {
            return Problem {
                cause: crate::secrets::redact(&cause),
                ..credentials::left_behind()
            };
        }
        Task::OnCluster(ClusterAction::AwaitDns) => {
            "check `corefile` in the inventory and `kubectl -n kube-system logs -l k8s-app=kube-dns`, then run the same command again"
        }
        Task::OnHost(
            _,
            Action::PrepareInit
            | Action::Init
            | Action::PrepareControlPlane
            | Action::JoinEtcd
            | Action::FinishControlPlane
            | Action::JoinWorker,
        ) => {
            "put that right, then run the same command again: it resumes, so do not run `kubeadm reset`; -vv shows all of kubeadm's output"
        }
        _ => "put that right, then run the same command again: it resumes",
    };
    let problem = Problem::new(task.describe().0, cause, remedy);
    task.host()
        .into_iter()
        .fold(problem, |problem, host| problem.on(&host.node.name))
}
