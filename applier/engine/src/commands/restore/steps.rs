//! Performs the steps of a restore.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Context, Result};
use kbundle_planner::{
    model::Node,
    plan::{Reroute, Step, StepId},
};
use kbundle_protocol::{HostFile, NoteProven, OpenPacks, Place, RestartKubelet, WritePack};
use serde_json::Value;

use super::{first, tasks::Task};
use crate::{
    commands::{backup::Backup, reroute},
    kube::{self, NODES},
    operator::Event,
    runner::Executor,
    session::Session,
    steps::{ApplyContext, join},
    wait::until,
};

const PIECE: u64 = 512 << 10;
/// Pieces on their way.
const WINDOW: usize = 6;
const PIECE_TIME: Duration = Duration::from_secs(600);

pub struct Restorer<'a> {
    pub session: &'a Session<'a>,
    pub backup: &'a Backup,
    pub run: ApplyContext<'a>,
}

impl Restorer<'_> {
    /// As a pack is, so a transfer that was cut off goes on from its last byte.
    async fn upload(&self, step: StepId, node: &Node<'_>) -> Result<()> {
        let (agent, pack) = (self.session.fleet.agent(node.index), self.backup.snapshot);
        let mut in_flight = VecDeque::new();
        let held = agent.call(OpenPacks { packs: vec![pack] }).await?;
        for offset in (held.first().copied().unwrap_or(0)..pack.size).step_by(PIECE as usize) {
            let piece = self
                .backup
                .snapshot_piece(offset, PIECE)
                .context("reading the backup")?;
            in_flight.push_back(agent.send_sealed(WritePack { pack, offset }, &piece, PIECE_TIME));
            if in_flight.len() > WINDOW
                && let Some(written) = in_flight.pop_front()
            {
                written.await?;
            }
            self.session.access.operator.show(Event::Sent {
                step,
                bytes: offset,
                total: pack.size,
            });
        }
        for written in in_flight {
            written.await?;
        }
        Ok(())
    }

    /// Those that the inventory has too are `apply`'s to write.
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

    /// A kubelet registers only as it starts, and its Node may be newer than the backup.
    async fn wake(&self, worker: &Reroute) -> Result<()> {
        let Session { fleet, api, .. } = self.session;
        reroute::perform(fleet, worker).await?;
        fleet
            .agent(worker.index)
            .call(NoteProven {
                proven: false,
                cluster_id: None,
            })
            .await?;
        fleet
            .agent(worker.index)
            .call(RestartKubelet {
                serving: false,
                token: None,
            })
            .await?;
        let renewed = || kube::lease_renewal(api, &worker.name);
        let before = renewed().await?;
        until(async || {
            let is_back = renewed().await? != before
                && api
                    .find::<Value>(&format!("{NODES}/{}", worker.name))
                    .await?
                    .is_some();
            Ok(is_back
                .then_some(())
                .ok_or_else(|| "its kubelet has not reached the restored cluster".to_owned()))
        })
        .await
    }
}

impl<'a> Executor<Task<'a>> for Restorer<'a> {
    async fn perform(&self, id: StepId, step: &Step<Task<'a>>) -> Result<()> {
        match step.task {
            Task::Ordinary(step) => self.run.perform(id, step).await,
            Task::Upload(node) => self.upload(id, node).await,
            Task::SetAside(node) => join::set_aside(&self.run, node).await,
            Task::PlaceFiles(node) => {
                self.session
                    .fleet
                    .agent(node.index)
                    .call(Place {
                        files: self.files(),
                    })
                    .await
            }
            Task::Seed(node) => first::seed(&self.run, node, self.backup).await,
            Task::Start(node) => first::start(&self.run, node, self.backup).await,
            Task::Wake(worker) => self.wake(worker).await,
        }
    }

    fn remedy(&self, task: &Task<'a>, error: &anyhow::Error) -> Option<&'static str> {
        match task {
            Task::Ordinary(step) => self.run.remedy(&step.task, error),
            Task::Wake(_) => Some(
                "see `journalctl -u kubelet` there and, with a load balancer of the site's, its backends; then run `kbundle apply`",
            ),
            _ => None,
        }
    }
}
