//! Performs the steps of a restore.

use anyhow::{Context, Result};
use kbundle_planner::plan::{Reroute, Step, StepId, restore::Task};
use kbundle_protocol::{HostFile, NoteProven, Place, RestartKubelet};

use super::first;
use crate::{
    backup::Backup,
    commands::reroute,
    kube,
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
            Task::Upload(node) => Operation::new("upload-snapshot", "deliver etcd's snapshot", steps::backup::upload(run, id, node, backup)),
            Task::SetAside(node) => Operation::new("set-aside", "end its pods, and move its etcd data and certificates aside", join::set_aside(run, node)),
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
