//! What each step of `readdress` does.

use std::{cell::OnceCell, net::SocketAddr};

use anyhow::{Context, Result};
use kbundle_planner::{
    Problem,
    diff::{
        NodeDiff,
        change::{API_SERVER, ETCD},
    },
    kube::{
        ApiEndpoint,
        etcd::{NO_SPACE, PEER_PORT},
        objects::version,
    },
    model::Node,
    plan::{
        Step, StepId,
        readdress::{Phase, Task},
    },
    render,
    render::overlay::Aspect,
};
use kbundle_protocol::{
    Checkpoint, Discard, Leftover, MoveNode, NewMember, Outdate, PartKind, Place, Release,
    RestartKubelet, RestoreEtcd, StopControlPlane, Unfinished, backup::BackupReason,
};
use serde_json::json;

use super::{
    backup, context::ApplyContext, kubeadm, logs::with_logs, nodes, renewal::Renewal,
    rollout::control_plane, table,
};
use crate::{
    backup::Backup,
    kube::{self, etcd},
    random::random_hex,
    runner::{Executor, Operation},
    wait::CLEANING_TIME,
};

const CHANGE: Unfinished = Unfinished::Address;

pub struct Mover<'a> {
    run: &'a ApplyContext<'a>,
    latest: OnceCell<Backup>,
    /// The same for all members.
    token: String,
    renewal: Renewal<'a>,
}

impl<'a> Executor<Task<'a>> for Mover<'a> {
    fn operation<'s>(&'s self, id: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        let run = self.run;
        let (diff, phase) = match &step.task {
            Task::Apply(task) => return table::operation(run, id, task, step.disruptive),
            Task::Collect => {
                return Operation::new(
                    "collect-data",
                    "back up each member of etcd, and fetch the latest data",
                    self.collect(),
                );
            }
            Task::Relieve => {
                return Operation::new(
                    "relieve-etcd",
                    "make room in etcd, if it is out of quota",
                    self.relieve(),
                );
            }
            Task::Own(diff, phase) => (*diff, phase),
        };
        let (node, agent) = (diff.node, run.agent(diff.node));
        match phase {
            Phase::CheckRestorer => Operation::new(
                "check-etcd",
                "see that etcd's image can restore a snapshot",
                backup::check_restorer(run, node),
            ),
            Phase::Mark => Operation::new(
                "note-move",
                "note that it moves",
                agent.call(Checkpoint {
                    change: CHANGE,
                    paths: Vec::new(),
                }),
            ),
            Phase::Announce => Operation::new(
                "update-member",
                "tell etcd its new address",
                self.announce(node),
            ),
            Phase::Stop => {
                Operation::new("stop", "stop its kubelet and its control plane", async {
                    agent.send(StopControlPlane {}, &[], CLEANING_TIME).await
                })
            }
            Phase::RestoreEtcd => Operation::new(
                "restore-etcd",
                "give its etcd that data, and the members' new addresses",
                self.restore_etcd(id, node),
            ),
            Phase::Move => Operation::new(
                "move",
                "put its new address in its files and certificates",
                self.move_files(diff),
            ),
            Phase::Start => Operation::new("kubelet", "restart its kubelet", async move {
                run.configure(diff, PartKind::Kubelet).await?;
                agent
                    .call(RestartKubelet {
                        serving: false,
                        token: None,
                    })
                    .await
            }),
            Phase::AwaitApi => Operation::new(
                "await-api",
                "wait until its API server is ready",
                self.await_api(node),
            ),
            Phase::Await => Operation::new(
                "await-return",
                "wait until the cluster has it at its new address",
                self.await_return(node),
            ),
            Phase::RestartDaemons => Operation::new(
                "restart-daemons",
                "restart its DaemonSet pods on the host's network",
                nodes::replace_host_network_daemons(run, node),
            ),
            Phase::Finish => Operation::new(
                "finish-move",
                "note that it has moved",
                agent.call(Release { change: CHANGE }),
            ),
        }
    }

    async fn clean_up(&self) -> Result<()> {
        self.run.clean_up().await
    }

    fn left_behind(&self) -> Option<Problem> {
        self.run.left_behind()
    }
}

impl<'a> Mover<'a> {
    pub fn new(run: &'a ApplyContext<'a>) -> Self {
        Self {
            run,
            latest: OnceCell::new(),
            token: random_hex(8),
            renewal: Renewal::within(run, &[]),
        }
    }

    async fn announce(&self, node: &Node<'_>) -> Result<()> {
        let api = self.run.api;
        if node.facts().etcd.is_none() {
            return Ok(());
        }
        let members = etcd::members(api).await?;
        let member = members
            .iter()
            .find(|it| it.name == node.name.as_str())
            .context("etcd has no member of its name")?;
        // One that still works at its former address is about to stop.
        if member
            .ips()
            .any(|ip| ip != node.ip() && node.host.has_address(ip))
        {
            control_plane::await_others(self.run, node, true).await?;
        }
        let update = json!({"ID": member.id, "peerURLs": [format!("https://{}", SocketAddr::new(node.ip(), PEER_PORT))]});
        api.etcd("/v3/cluster/member/update", &update)
            .await?
            .context("etcd has lost its member")?;
        Ok(())
    }

    /// All have stopped by now, so none has more than this.
    async fn collect(&self) -> Result<()> {
        let fleet = self.run.fleet;
        let all = backup::salvage_all(fleet, self.run.desired.inventory, |_| {
            Some(BackupReason::Recovery)
        })
        .await;
        let all = all
            .into_iter()
            .map(|(host, made)| Ok((host, made?)))
            .collect::<Result<Vec<_>>>()?;
        let (host, made) = all.first().context("no control plane has etcd's data")?;
        let latest = backup::fetch(fleet.agent(*host), &made.path).await?;
        self.latest.get_or_init(|| latest);
        Ok(())
    }

    async fn restore_etcd(&self, step: StepId, node: &Node<'_>) -> Result<()> {
        let (run, latest) = (
            self.run,
            self.latest.get().context("the data was not fetched")?,
        );
        let (pod, data) = (
            node.facts().kubernetes.components.get(ETCD),
            node.facts().etcd.clone().and_then(|it| it.directory),
        );
        let (pod, data) = pod
            .zip(data)
            .context("etcd's manifest is missing or damaged")?;
        let members = run.desired.selected().filter(|it| it.is_control_plane());
        let member = NewMember {
            name: node.name.to_string(),
            peers: members
                .map(|it| (it.name.to_string(), SocketAddr::new(it.ip(), PEER_PORT)))
                .collect(),
            token: self.token.clone(),
            data,
            goes_back: false,
        };
        backup::upload(run, step, node, latest).await?;
        let restore = RestoreEtcd {
            snapshot: latest.snapshot,
            member,
            image: pod.image.clone(),
            containerd: node.runtime.containerd(),
        };
        run.agent(node).send(restore, &[], CLEANING_TIME).await
    }

    async fn move_files(&self, diff: &NodeDiff<'_>) -> Result<()> {
        let (run, node, agent) = (self.run, diff.node, self.run.agent(diff.node));
        if let Some(release) = node
            .facts()
            .kubernetes
            .components
            .get(API_SERVER)
            .and_then(|it| version(&it.image))
        {
            let config = render::kubeadm::reconfigure(
                run.desired,
                node,
                run.desired.kubeadm_config.clone(),
                &release,
            );
            let etcds = Aspect::EtcdCertificates
                .certificates()
                .iter()
                .filter(|_| node.facts().etcd.is_some());
            for (stem, name) in Aspect::ApiCertificate.certificates().iter().chain(etcds) {
                agent
                    .call(Discard {
                        leftover: Leftover::Certificate(stem.into()),
                    })
                    .await?;
                kubeadm::run(run, node, &["init", "phase", "certs", name], config.clone()).await?;
            }
        }
        // They are checked in the second half: until the other nodes have moved, their routes cannot be made.
        let parts = vec![PartKind::System, PartKind::ApiName];
        let files = parts
            .iter()
            .filter_map(|&kind| diff.part(kind))
            .flat_map(|it| it.files.clone())
            .collect();
        agent.call(Outdate { parts }).await?;
        agent.call(Place { files }).await?;
        agent.call(MoveNode { to: node.ip() }).await?;
        control_plane::restrict(run, node).await
    }

    async fn relieve(&self) -> Result<()> {
        let alarms = etcd::alarms(self.run.api).await?;
        match alarms.iter().any(|it| it.name == NO_SPACE) {
            true => super::etcd::relieve(self.run).await,
            false => Ok(()),
        }
    }

    async fn await_api(&self, node: &Node<'_>) -> Result<()> {
        let run = self.run;
        if let Some(former) = node.facts().kubernetes.api_server {
            let endpoint = ApiEndpoint {
                host: node.id(),
                address: SocketAddr::new(node.ip(), former.port()),
            };
            let ready = run.api.await_own(endpoint).await;
            with_logs(run.agent(node), ready).await?;
            run.api.forget(node.id());
            run.api.add(endpoint);
        }
        Ok(())
    }

    async fn await_return(&self, node: &Node<'_>) -> Result<()> {
        let run = self.run;
        self.renewal.revive(node).await?;
        let has_moved = |object: Option<&kbundle_planner::kube::objects::KubeNode>| {
            let shows_it = object.is_some_and(|it| it.internal_ips.contains(&node.ip()));
            Ok(shows_it
                .then_some(())
                .ok_or(format!("its Node does not show {}", node.ip())))
        };
        let back = kube::await_kubelet(
            run.api,
            node.name.as_str(),
            run.desired.inventory.upgrade.return_timeout,
            has_moved,
        )
        .await;
        with_logs(run.agent(node), back).await
    }
}
