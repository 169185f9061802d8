//! Performs the steps of `apply` and `stage`.

mod credentials;
mod deliver;
mod dns;
mod enter;
mod kubeadm;
mod nodes;
pub mod refound;

use std::time::Duration;

use anyhow::Result;
use kbundle_protocol::{Configure, Import, Install};

pub use credentials::issue_token;
pub use nodes::until;

use crate::{
    Operator, Problem,
    access::Agent,
    cluster::api::Api,
    fleet::Fleet,
    plan::{Action, ClusterAction, Task},
    session::Session,
    site::{Node, Site},
    steps::{Performer, Step, StepId},
    supply::Supply,
    survey::Surveyed,
};

pub use deliver::{Delivered, Delivery};

pub struct Run<'a> {
    site: &'a Site<'a>,
    fleet: &'a Fleet<'a>,
    api: &'a Api<'a>,
    supply: &'a Supply<'a>,
    operator: &'a Operator,
    verbosity: u8,
    credentials: credentials::Credentials,
    pub delivery: Delivery<'a>,
    /// The Nodes once all have joined, read once for every host's routes.
    joined: tokio::sync::OnceCell<Vec<crate::cluster::objects::KubeNode>>,
}

impl<'a> Run<'a> {
    pub fn new(
        site: &'a Site<'a>,
        session: &'a Session<'a>,
        supply: &'a Supply<'a>,
        verbosity: u8,
    ) -> Self {
        Self {
            site,
            fleet: session.fleet,
            api: &session.api,
            supply,
            operator: &session.access.operator,
            verbosity,
            credentials: Default::default(),
            delivery: Delivery::default(),
            joined: Default::default(),
        }
    }

    fn agent(&self, node: &Node) -> &'a Agent {
        self.fleet.agent(node.index)
    }
}

impl<'a> Performer<Task<'a>> for Run<'a> {
    async fn perform(&self, id: StepId, step: &Step<Task<'a>>) -> Result<()> {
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
            Action::Mend => {
                let (generation, damage) = (host.artifacts.generation.clone(), host.damage.clone());
                agent
                    .send(
                        kbundle_protocol::Mend { generation, damage },
                        &[],
                        time_for(host),
                    )
                    .await?;
                if step.disruptive {
                    nodes::await_restart(self, node).await?;
                }
                Ok(())
            }
            Action::Deliver => deliver::deliver(self, id, host).await,
            Action::Install => {
                let install = Install {
                    bundle: self.supply.id,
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

    fn remedy(&self, task: &Task<'a>, error: &anyhow::Error) -> Option<&'static str> {
        remedy(task, error)
    }

    async fn wind_up(&self) -> Result<()> {
        if self.credentials.were_made() {
            credentials::revoke(self).await
        } else {
            Ok(())
        }
    }

    fn left_behind(&self) -> Option<Problem> {
        let cause = "the join token and the uploaded certificates could not be deleted";
        self.credentials
            .were_made()
            .then(|| Problem::new("revoke", cause, credentials::LEFT_BEHIND))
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

fn remedy(task: &Task, error: &anyhow::Error) -> Option<&'static str> {
    let cause = format!("{error:#}");
    Some(match task {
        _ if cause.contains("ImagePull") => {
            "copy the bundle's images to the site's registry with `kbundle push`, and check [registry] in the inventory"
        }
        _ if cause.contains("discarded") => {
            "run the same command again; if this recurs, run `kbundle verify` and check the host's disk"
        }
        Task::OnCluster(ClusterAction::Revoke) => credentials::LEFT_BEHIND,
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
        _ => return None,
    })
}
