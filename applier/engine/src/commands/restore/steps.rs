//! Performs the steps of a restore.

use anyhow::{Context, Result, ensure};
use kbundle_planner::{
    kube::ApiEndpoint,
    model::{HostId, Node, membership},
    plan::{Reroute, Step, StepId, restore::Task},
};
use kbundle_protocol::{HostFile, NoteLastSnapshot, NoteProven, Place, RestartKubelet};

use super::first;
use crate::{
    backup::Backup,
    commands::reroute,
    kube::{self, api::Api},
    runner::{Executor, Operation},
    session::Session,
    steps::{self, ApplyContext, join},
};

pub struct Restorer<'a> {
    pub session: &'a Session<'a>,
    pub backup: &'a Backup,
    pub run: ApplyContext<'a>,
}

impl Restorer<'_> {
    /// The backup's mounted files, without those that the inventory lists, which `apply` writes.
    fn files(&self) -> Vec<HostFile> {
        let cluster = &self.session.access.inventory.cluster;
        let listed = || {
            [
                &cluster.api_server,
                &cluster.controller_manager,
                &cluster.scheduler,
            ]
            .into_iter()
            .flat_map(|it| &it.files)
        };
        let mut files = self.backup.mounted_files();
        files.retain(|file| {
            !listed().any(|listed| file.path == std::path::Path::new(listed.to.as_str()))
        });
        files
    }

    async fn set_aside(&self, node: &Node<'_>) -> Result<()> {
        if self.backup.is_a_members_data() && node.is_control_plane() {
            let (fleet, hosts) = (self.session.fleet, &self.session.fleet.hosts);
            let endpoint = |host: HostId| {
                Some(ApiEndpoint {
                    host,
                    address: hosts[host].facts.kubernetes.api_server?,
                })
            };
            let former = Api::through(
                fleet,
                membership::endpoints(hosts)
                    .into_iter()
                    .filter_map(endpoint),
            );
            ensure!(
                !former.serves().await,
                "the cluster serves again, and would lose what it has written since its data was saved"
            );
        }
        let snapshot = (!self.backup.is_from_the_past()).then_some(self.backup.snapshot.digest);
        self.run
            .agent(node)
            .call(NoteLastSnapshot { snapshot })
            .await?;
        join::set_aside(&self.run, node).await
    }

    /// Points a worker at the restored cluster and restarts its kubelet, which registers only as it starts.
    async fn reconnect(&self, worker: &Reroute) -> Result<()> {
        let Session { fleet, api, .. } = self.session;
        reroute::perform(fleet, worker).await?;
        fleet
            .agent(worker.host)
            .call(NoteProven {
                proven: false,
                cluster_id: None,
            })
            .await?;
        fleet
            .agent(worker.host)
            .call(RestartKubelet {
                serving: false,
                token: None,
            })
            .await?;
        let back = kube::await_reconnection(api, self.session.access.inventory, &worker.name).await;
        back.context("its kubelet has not reached the restored cluster")
    }
}

impl<'a> Executor<Task<'a>> for Restorer<'a> {
    fn operation<'s>(&'s self, id: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        let (run, backup) = (&self.run, self.backup);
        match &step.task {
            Task::Prepare(task) => steps::operation(run, id, task, step.disruptive),
            Task::Upload(node) => Operation::new("upload-snapshot", "deliver etcd's snapshot", async move {
                steps::backup::check_restorer(run, node).await?;
                steps::backup::upload(run, id, node, backup).await
            }),
            Task::SetAside(node) => Operation::new("set-aside", "end its pods, and move its etcd data and certificates aside", self.set_aside(node)),
            Task::PlaceFiles(node) => Operation::new("place-files", "write the backup's encryption key and mounted files", async {
                run.agent(node).call(Place { files: self.files() }).await
            }),
            Task::RestoreEtcd(node) => Operation::new("restore-etcd", "restore etcd's data and the certificates", first::restore_etcd(run, node, backup)),
            Task::Start(node) => Operation::new("init", "start the control plane (kubeadm init)", first::start(run, node, backup)),
            Task::Reconnect(worker) => Operation::new("reconnect", "point it at the restored cluster, and restart its kubelet", self.reconnect(worker))
                .remedy("see `journalctl -u kubelet` there and, with a load balancer of the site's, its backends; then run `kbundle apply`"),
        }
    }
}
