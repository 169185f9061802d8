//! What each step of `reboot` does.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kbundle_bundles::Digest;
use kbundle_planner::{
    kube::objects::{has_ended, is_ready, text, trouble},
    model::Node,
    plan::{
        Step, StepId,
        reboot::{ANNOTATION, Note, Phase, Target, Task},
    },
};
use kbundle_protocol::{Reboot, Script};
use serde_json::{Value, json};

use super::{
    context::ApplyContext,
    hooks, nodes, probe,
    rollout::{control_plane, drain, static_pods},
    table,
};
use crate::{
    fleet::Access,
    kube::{self, path, quorum, watch},
    runner::{Executor, Operation},
    transport::Disconnected,
    wait::until_within,
};

const SCRIPT_TIME: Duration = Duration::from_secs(60 * 60);
const STOPPED: &str = "no further node was taken, and this one stays out of service: put that right, then run the same command again";

const POD_IS_DOWN: &str =
    "no further node was taken: mend or delete that pod, then run the same command again";

pub struct RebootOptions {
    /// Runs on each node once it is drained.
    pub script: Option<String>,
    /// Only the hosts whose OS asks for it.
    pub if_needed: bool,
    /// How long a host may take until SSH answers again.
    pub timeout: Duration,
}

pub struct Rebooter<'a> {
    pub access: &'a Access<'a>,
    pub run: &'a ApplyContext<'a>,
    pub options: &'a RebootOptions,
}

impl<'a> Executor<Task<'a>> for Rebooter<'a> {
    fn operation<'s>(&'s self, id: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        let (target, phase) = match &step.task {
            Task::Apply(task) => return table::operation(self.run, id, task, step.disruptive),
            Task::Finish => {
                return Operation::new(
                    "finish-reboot",
                    "note that the round has ended",
                    self.finish(),
                );
            }
            Task::Own(target, phase) => (*target, phase),
        };
        let node = target.diff.node;
        match phase {
            Phase::Gate => {
                let effect = control_plane::await_others(self.run, node, true);
                Operation::new(
                    "gate",
                    "see that the other control planes can carry the cluster",
                    effect,
                )
            }
            Phase::Drain => Operation::new("drain", "cordon and drain it", self.drain(target)),
            Phase::Script => {
                Operation::new("script", "run the script", self.script(target)).remedy(STOPPED)
            }
            Phase::Reboot => {
                Operation::new("reboot", "reboot it", self.reboot(target)).remedy(STOPPED)
            }
            Phase::Return => Operation::new(
                "await-return",
                "wait until it is back in the cluster",
                self.await_return(node),
            )
            .remedy(STOPPED),
            Phase::Done => Operation::new(
                "await-pods",
                "wait for the pods that stopped with it",
                self.await_stopped_pods(target),
            )
            .remedy(POD_IS_DOWN),
        }
    }

    async fn clean_up(&self) -> Result<()> {
        self.run.clean_up().await
    }
}

impl Rebooter<'_> {
    async fn annotate(&self, node: &Node<'_>, note: Option<Note>) -> Result<()> {
        let text = note.map(|note| json!(note).to_string());
        let patch = json!({"metadata": {"annotations": {ANNOTATION: text}}});
        self.run
            .api
            .patch(&kube::node(&node.name), &patch)
            .await
            .map(drop)
    }

    async fn note(
        &self,
        target: &Target<'_>,
        stopped: Vec<(String, String)>,
        is_done: bool,
    ) -> Result<()> {
        let note = Note {
            script: self.options.script.as_ref().map(Digest::of),
            at: SystemTime::now(),
            boot: target.boot.clone(),
            stopped,
            is_done,
        };
        self.annotate(target.diff.node, Some(note)).await
    }

    async fn finish(&self) -> Result<()> {
        for diff in self.run.diffs {
            self.annotate(diff.node, None).await?;
        }
        Ok(())
    }

    async fn take_out(&self, target: &Target<'_>) -> Result<()> {
        drain::note_absence(self.run, target.diff.node).await?;
        kube::drain::cordon(self.run.api, target.diff.node.name.as_str()).await?;
        probe::mark_unproven(self.run, [target.diff]).await
    }

    /// Nobody has consented to stopping pods that the plan had leave.
    async fn drain(&self, target: &Target<'_>) -> Result<()> {
        let stayed = drain::evict(self.run, target.diff).await?;
        if !stayed.is_empty() {
            drain::return_to_service(self.run, target.diff.node).await?;
            bail!(
                "no other node has room for these pods, so make room or lower `batch`: {}",
                stayed.join(", ")
            );
        }
        Ok(())
    }

    /// The next node may hold the other replica of one of those pods.
    async fn await_stopped_pods(&self, target: &Target<'_>) -> Result<()> {
        let api = self.run.api;
        let object = api.get(&kube::node(&target.diff.node.name)).await?;
        let stopped = Note::on(&object).map(|it| it.stopped).unwrap_or_default();
        let are_back = async || {
            for (namespace, name) in &stopped {
                let pod = api
                    .find::<Value>(&path::within::<Pod>(namespace).named(name))
                    .await?;
                if let Some(pod) = pod.filter(|it| !is_ready(it) && !has_ended(it)) {
                    return Ok(Err(format!("the pod {namespace}/{}", trouble(&pod))));
                }
            }
            Ok(Ok(()))
        };
        let watched = [path::all::<Pod>().on_node(Some(target.diff.node.name.as_str()))];
        let limit = self.run.desired.inventory.upgrade.drain_timeout;
        watch::until(api, &watched, limit, are_back).await?;
        self.note(target, Vec::new(), true).await
    }

    async fn script(&self, target: &Target<'_>) -> Result<()> {
        let (run, node) = (self.run, target.diff.node);
        self.take_out(target).await?;
        let script = Script {
            text: self.options.script.clone().unwrap_or_default().into(),
            environment: hooks::environment(run, node, "reboot"),
            limit: SCRIPT_TIME,
        };
        hooks::run(run, run.agent(node), node, "reboot", script).await?;
        self.note(target, Vec::new(), false).await
    }

    async fn reboot(&self, target: &Target<'_>) -> Result<()> {
        let (run, node) = (self.run, target.diff.node);
        self.take_out(target).await?;
        if node.is_control_plane() {
            // The drain and the script may have taken an hour.
            control_plane::await_others(run, node, true).await?;
            self.hand_over_etcd(node).await?;
        }
        let pods = kube::pods_on(run.api, node.name.as_str()).await?;
        let key = |pod: &Value| {
            ["namespace", "name"]
                .map(|it| text(&pod["metadata"][it]).to_owned())
                .into()
        };
        self.note(
            target,
            pods.iter().filter(|pod| is_ready(pod)).map(key).collect(),
            false,
        )
        .await?;
        match run.agent(node).call(Reboot {}).await {
            Err(error) if !error.is::<Disconnected>() => return Err(error),
            _ => {}
        }
        let connect = async || {
            Ok(run
                .fleet
                .reconnect(self.access, node.id(), &target.boot)
                .await)
        };
        until_within(self.options.timeout, connect)
            .await
            .context("no new boot was seen")
    }

    fn has_etcd(&self, node: &Node) -> bool {
        node.is_control_plane() && self.run.desired.cluster.is_some_and(|it| it.etcd.is_some())
    }

    async fn hand_over_etcd(&self, node: &Node<'_>) -> Result<()> {
        if !self.has_etcd(node) {
            return Ok(());
        }
        let voters = quorum::voters(self.run.api).await?;
        let own = voters.iter().filter(|it| it.member.is_at(node.ip()));
        let own = Vec::from_iter(own.map(|it| &*it.member.id));
        quorum::move_leadership(self.run.api, &voters, &own).await
    }

    async fn await_return(&self, node: &Node<'_>) -> Result<()> {
        let run = self.run;
        if node.is_control_plane() {
            run.api
                .await_own(control_plane::own_endpoint(node)?)
                .await?;
        }
        if self.has_etcd(node) {
            let votes = async || {
                let voters = quorum::voters(run.api).await?;
                let is_well = voters
                    .iter()
                    .any(|it| it.healthy && it.member.is_at(node.ip()));
                Ok(is_well
                    .then_some(())
                    .ok_or("its etcd is not healthy".to_owned()))
            };
            until_within(run.desired.inventory.upgrade.return_timeout, votes).await?;
        }
        nodes::await_return(run, node, None).await?;
        static_pods::await_ready(run, node).await?;
        match run.desired.can_run_pods() {
            true => nodes::await_ready(run, node).await,
            false => Ok(()),
        }
    }
}
