//! Performs the steps of `apply` and `stage`.

mod addon;
mod credentials;
mod deliver;
mod dns;
pub mod enter;
mod hooks;
pub mod kubeadm;
pub mod nodes;

mod probe;
mod rollout;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    slice,
    time::Duration,
};

use anyhow::Result;
use kbundle_protocol::{Configure, Import, Install, Lay, Unfinished};
use kbundle_protocol::{InstallPackages, ReadBlob, SetHostname, TryPrograms};
use tokio::sync::OnceCell;

pub use credentials::issue_token;

use crate::{
    Operator, Problem,
    access::Agent,
    cluster::{Record, api::Api, drain, objects::KubeNode, policies},
    fleet::Fleet,
    plan::{self, Action, Checking, ClusterAction, Safeguard, Task},
    probe::Failure,
    render,
    session::Session,
    site::{Node, Site},
    steps::{Performer, Step, StepId},
    supply::Supply,
    survey::Surveyed,
};

pub use deliver::Delivery;

pub struct Run<'a> {
    pub site: &'a Site<'a>,
    hosts: &'a [Surveyed<'a>],
    fleet: &'a Fleet<'a>,
    pub api: &'a Api<'a>,
    supply: &'a Supply<'a>,
    operator: &'a Operator,
    verbosity: u8,
    credentials: credentials::Credentials,
    pub delivery: Delivery<'a>,
    /// The Nodes once all have joined, read once for every host's routes.
    joined: OnceCell<Vec<KubeNode>>,
    /// The images that workloads name, read once for every host's collection.
    images_in_use: OnceCell<Vec<String>>,
    /// The cluster's record as this run last wrote it.
    record: RefCell<Record>,
    /// What the last probe of each host could not show.
    pub unproven: RefCell<BTreeMap<usize, String>>,
    turns: drain::Turns,
    has_probed: Cell<bool>,
    /// The kinds of change after which a node has passed the probe.
    proven_changes: RefCell<BTreeSet<Unfinished>>,
}

impl<'a> Run<'a> {
    pub fn new(
        site: &'a Site<'a>,
        hosts: &'a [Surveyed<'a>],
        session: &'a Session<'a>,
        supply: &'a Supply<'a>,
        verbosity: u8,
    ) -> Self {
        Self {
            site,
            hosts,
            unproven: Default::default(),
            turns: Default::default(),
            has_probed: Cell::default(),
            proven_changes: Default::default(),
            fleet: session.fleet,
            api: &session.api,
            supply,
            operator: &session.access.operator,
            verbosity,
            credentials: Default::default(),
            delivery: Delivery::default(),
            joined: Default::default(),
            images_in_use: Default::default(),
            record: RefCell::new(site.settings.record.clone()),
        }
    }

    async fn amend_record(&self, amend: impl FnOnce(&mut Record)) -> Result<()> {
        amend(&mut self.record.borrow_mut());
        let record = self.record.borrow().clone();
        record.write(self.api).await
    }

    async fn set_safeguards(&self) -> Result<()> {
        for safeguard in plan::safeguards(self.site) {
            match safeguard {
                Safeguard::RequireSigners => {
                    self.amend_record(|record| record.signers.clone_from(&self.site.signers))
                        .await?
                }
                Safeguard::RefuseNetworkPolicies(refused) => {
                    policies::set_network_policies_refused(self.api, refused).await?
                }
                Safeguard::DnsBudget => dns::give_budget(self).await?,
                Safeguard::Unfence(node) => {
                    policies::lift(self.api, &policies::fence_name(&node)).await?
                }
            }
        }
        Ok(())
    }

    async fn install(&self, host: &Surveyed<'_>) -> Result<()> {
        let install = Install {
            bundle: self.supply.id,
            blobs: host.artifacts.blobs(),
            generation: host.artifacts.generation.clone(),
        };
        self.agent(host.node)
            .send(install, &[], time_for(host))
            .await
    }

    async fn import(&self, host: &Surveyed<'_>) -> Result<()> {
        match host.artifacts.images.clone() {
            Some(set) => {
                self.agent(host.node)
                    .send(Import { set }, &[], time_for(host))
                    .await
            }
            None => Ok(()),
        }
    }

    /// Nothing happens if the host has no such part.
    async fn configure(&self, host: &Surveyed<'_>, part: &str) -> Result<()> {
        match host.part(part).cloned() {
            Some(part) => self.agent(host.node).call(Configure { part }).await,
            None => Ok(()),
        }
    }

    async fn stored(&self, node: &Node<'_>, blob: kbundle_bundles::Blob) -> Result<Vec<u8>> {
        Ok(hex::decode(
            self.agent(node).call(ReadBlob { blob }).await?.expose(),
        )?)
    }

    pub fn agent(&self, node: &Node) -> &'a Agent {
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
                return dns::set_corefile(self).await;
            }
            Task::OnCluster(ClusterAction::SpreadDns) => return dns::spread(self).await,
            Task::OnCluster(ClusterAction::SetSafeguards) => return self.set_safeguards().await,
            Task::OnCluster(ClusterAction::AwaitDns) => return dns::await_ready(self).await,
            Task::OnCluster(ClusterAction::ConfigureKubeProxy) => {
                return rollout::kube_proxy::configure(self).await;
            }
            Task::OnCluster(ClusterAction::RecordAdoption) => {
                return self.amend_record(|_| {}).await;
            }
        };
        let (node, agent) = (host.node, self.agent(host.node));
        // The agent notes the other changes itself.
        let affected = match action {
            Action::RestoreAddon(_) => self.hosts,
            Action::Addon(due) if due.addon.pod_network => self.hosts,
            Action::Addon(_) | Action::Configure(_) if action.may_break_pods() => {
                slice::from_ref(host)
            }
            _ => &[],
        };
        probe::doubt(self, affected).await?;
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
            Action::Install => self.install(host).await,
            Action::Configure(part) => match render::restart_of(&part.name) {
                Some(change) if step.disruptive || node.is_midway(change) => {
                    rollout::restart::service(self, host, part, change).await
                }
                _ => agent.call(Configure { part: part.clone() }).await,
            },
            Action::SetAside => enter::set_aside(self, node).await,
            Action::Probe(Checking::Change) => probe::prove(self, host).await,
            Action::Probe(Checking::Files) => rollout::restart::judge_files(self, host).await,
            Action::Probe(Checking::Run) => probe::conclude(self, host).await,
            Action::RestoreAddon(addon) => rollout::addons::restore(self, host, addon).await,
            Action::Import => self.import(host).await,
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
            Action::Lay => {
                let generation = host.artifacts.generation.clone();
                agent
                    .send(
                        Lay {
                            generation: generation.clone(),
                        },
                        &[],
                        time_for(host),
                    )
                    .await?;
                agent
                    .send(TryPrograms { generation }, &[], time_for(host))
                    .await
            }
            Action::GoBack => rollout::switch::go_back(self, host, Unfinished::Programs).await,
            Action::Snapshot => rollout::control_plane::snapshot(self, node).await,
            Action::SetConfig { upgrades } => {
                rollout::settings::set_config(self, host, upgrades).await
            }
            Action::UpgradeControlPlane { first } => {
                rollout::control_plane::upgrade(self, host, first).await
            }
            Action::Hook(moment) => rollout::service::hook(self, node, moment).await,
            Action::Drain => rollout::service::drain(self, node).await,
            Action::Switch => rollout::switch::switch(self, host).await,
            Action::Uncordon => rollout::service::uncordon(self, node).await,
            Action::Reconfigure => rollout::settings::reconfigure(self, host).await,
            Action::UpgradeAddons => rollout::addons::upgrade(self, host).await,
            Action::SetHostname => {
                agent
                    .call(SetHostname {
                        name: node.name.to_string(),
                    })
                    .await
            }
            Action::InstallPackages => match host.artifacts.extras.packages.clone() {
                Some(packages) => {
                    agent
                        .send(InstallPackages { packages }, &[], 3 * time_for(host))
                        .await
                }
                None => Ok(()),
            },
            Action::PlaceFiles => rollout::restart::place_files(self, host).await,
            Action::SiteHook(hook) => hooks::once(self, node, hook).await,
            Action::RehearseAddons => addon::rehearse(self, host).await,
            Action::Addon(due) => addon::install(self, host, due).await,
            Action::Collect => rollout::collect::collect(self, host).await,
            Action::TakeOver => rollout::take_over::take_over(self, host).await,
        }
    }

    fn remedy(&self, task: &Task<'a>, error: &anyhow::Error) -> Option<&'static str> {
        remedy(task, error)
    }

    async fn wind_up(&self) -> Result<()> {
        if self.credentials.were_made() {
            credentials::revoke(self).await?;
        }
        if self.has_probed.get() {
            crate::probe::sweep(self.api, None).await?;
        }
        Ok(())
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
    Duration::from_secs(600 + (host.artifacts.size() >> 20))
}

fn remedy(task: &Task, error: &anyhow::Error) -> Option<&'static str> {
    let cause = format!("{error:#}");
    let undone = error
        .downcast_ref::<rollout::Undone>()
        .and_then(|it| it.hop);
    if let Some(hop) = undone
        .or(error.downcast_ref::<Failure>().map(|it| it.hop))
        .filter(|_| !cause.contains("ImagePull"))
    {
        return Some(hop.remedy());
    }
    Some(match task {
        Task::OnHost(_, Action::Lay) => {
            "no node was changed: build the bundle with a release of that program that suits the hosts' OS"
        }
        Task::OnHost(_, Action::SiteHook(_) | Action::PlaceFiles) => {
            "no further member was changed: put that right, then run the same command again"
        }
        Task::OnHost(_, Action::RehearseAddons) => {
            "put that right, then run the same command again; no host was changed"
        }
        Task::OnHost(_, Action::Addon(_)) => {
            "put that right, or give it a longer `timeout` under [addon.NAME], then run the same command again"
        }
        Task::OnHost(_, Action::InstallPackages) => {
            "if the host's packages are newer than the bundle's, run `kbundle lock --update packages` and build again"
        }
        _ if cause.contains("ImagePull") => {
            "copy the bundle's images to the site's registry with `kbundle push`, and check [registry] in the inventory"
        }
        _ if cause.contains("discarded") => {
            "run the same command again; if this recurs, run `kbundle verify` and check the host's disk"
        }
        _ if error.is::<drain::Stuck>() => drain::STUCK_REMEDY,
        Task::OnHost(_, Action::UpgradeControlPlane { .. } | Action::Switch) => {
            "the rollout has stopped: put that right and run the same command again, or apply the former bundle"
        }
        Task::OnHost(_, Action::Reconfigure | Action::SetConfig { .. }) => {
            "correct the inventory, then run the same command again"
        }
        Task::OnCluster(ClusterAction::Revoke) => credentials::LEFT_BEHIND,
        Task::OnCluster(ClusterAction::AwaitDns | ClusterAction::SetCorefile) => {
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
