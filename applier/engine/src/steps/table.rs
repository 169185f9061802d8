//! Each step's name, title, effect and remedy.

use std::slice;

use anyhow::Result;
use kbundle_planner::{
    Problem,
    plan::{
        Step, StepId,
        apply::{Action, ClusterAction, ProbeAfter, Task},
    },
    render,
};
use kbundle_protocol::{
    Configure, InstallPackages, SetHostname, StageBinaries, TryPrograms, Unfinished,
};

use super::{
    addon,
    context::{ApplyContext, time_for},
    credentials, deliver, dns, hooks, join, nodes, probe,
    rollout::{
        self, addons, collect, control_plane, kube_proxy, restart, service, settings, switch,
        take_over,
    },
};
use crate::{
    kube::drain,
    probe::{Failure, sweep},
    runner::Executor,
};

impl<'a> Executor<Task<'a>> for ApplyContext<'a> {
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
                return kube_proxy::configure(self).await;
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
            Action::Repair => {
                let (generation, damage) = (host.artifacts.generation.clone(), host.damage.clone());
                agent
                    .send(
                        kbundle_protocol::Repair { generation, damage },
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
                    restart::service(self, host, part, change).await
                }
                _ => agent.call(Configure { part: part.clone() }).await,
            },
            Action::SetAside => join::set_aside(self, node).await,
            Action::Probe(ProbeAfter::Change) => probe::prove(self, host).await,
            Action::Probe(ProbeAfter::Files) => restart::judge_files(self, host).await,
            Action::Probe(ProbeAfter::Run) => probe::conclude(self, host).await,
            Action::RestoreAddon(addon) => addons::restore(self, host, addon).await,
            Action::Import => self.import(host).await,
            Action::PrepareInit => join::prepare_init(self, node).await,
            Action::Init => join::init(self, node).await,
            Action::Forget => join::forget(self, node).await,
            Action::PrepareControlPlane => join::prepare_control_plane(self, node).await,
            Action::JoinEtcd => join::join_etcd(self, node).await,
            Action::FinishControlPlane => join::finish_control_plane(self, node).await,
            Action::JoinWorker => join::join_worker(self, node).await,
            Action::Mark => nodes::mark(self, node).await,
            Action::PodNetwork => nodes::pod_network(self, node).await,
            Action::PodRoutes => nodes::pod_routes(self, node).await,
            Action::AwaitKubelet => nodes::await_restart(self, node).await,
            Action::AwaitReady => nodes::await_ready(self, node).await,
            Action::StageBinaries => {
                let generation = host.artifacts.generation.clone();
                agent
                    .send(
                        StageBinaries {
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
            Action::Rollback => switch::roll_back(self, host, Unfinished::Programs).await,
            Action::Snapshot => control_plane::snapshot(self, node).await,
            Action::SetConfig { upgrades } => settings::set_config(self, host, upgrades).await,
            Action::UpgradeControlPlane { first } => {
                control_plane::upgrade(self, host, first).await
            }
            Action::Hook(moment) => service::hook(self, node, moment).await,
            Action::Drain => service::drain(self, node).await,
            Action::Switch => switch::switch(self, host).await,
            Action::Uncordon => service::uncordon(self, node).await,
            Action::Reconfigure => settings::reconfigure(self, host).await,
            Action::UpgradeAddons => addons::upgrade(self, host).await,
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
            Action::PlaceFiles => restart::place_files(self, host).await,
            Action::SiteHook(hook) => hooks::once(self, node, hook).await,
            Action::RehearseAddons => addon::rehearse(self, host).await,
            Action::Addon(due) => addon::install(self, host, due).await,
            Action::GarbageCollect => collect::collect(self, host).await,
            Action::TakeOver => take_over::take_over(self, host).await,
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
            sweep(self.api, None).await?;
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
        Task::OnHost(_, Action::StageBinaries) => {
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
