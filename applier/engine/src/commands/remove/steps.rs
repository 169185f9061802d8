//! Performs the steps of a removal.

use anyhow::{Result, bail};
use kbundle_planner::{
    kube::{admission::fence_name, etcd},
    model::HostId,
    plan::{
        Reroute, Step, StepId,
        remove::{Target, Task, member_ids},
    },
};

use crate::{
    commands::{reroute, teardown::erase},
    kube::{self, admission, drain, etcd::remove, placement::Stranded, quorum},
    operator::Event,
    runner::{Cause, Executor, Operation},
    session::Session,
};

pub struct Remover<'a> {
    pub session: &'a Session<'a>,
    pub targets: &'a [Target<'a>],
    pub drained: &'a [&'a str],
    pub turns: drain::Turns,
}

impl Remover<'_> {
    async fn drain(&self, target: &Target<'_>) -> Result<()> {
        let (api, limit) = (
            &self.session.api,
            self.session.access.inventory.upgrade.drain_timeout,
        );
        // Or its pods could move to the next to go.
        for name in self.drained {
            drain::cordon(api, name).await?;
        }
        let drained =
            drain::drain(api, &target.name, limit, Stranded::Leave, &[], &self.turns).await;
        if drained
            .as_ref()
            .is_err_and(|error| error.is::<drain::Stuck>())
        {
            // Nothing is removed, so they all stay in service.
            for name in self.drained {
                drain::uncordon(api, name).await?;
            }
        }
        drained.map(drop)
    }

    async fn clean(&self, target: &Target<'_>, host: HostId) -> Result<()> {
        erase(self.session, host).await?;
        admission::lift(&self.session.api, &fence_name(&target.name)).await
    }

    async fn delete_node(&self, target: &Target<'_>) -> Result<()> {
        let Session { api, fleet, .. } = self.session;
        if target.needs_fence(&fleet.hosts) {
            admission::fence(api, &target.name).await?;
        }
        kube::delete_node(api, &target.name).await
    }

    async fn leave_etcd(&self, target: &Target<'_>) -> Result<()> {
        let (api, leaving) = (&self.session.api, member_ids(self.targets));
        // A member may have failed during the drain.
        let voters = quorum::voters(api).await?;
        if let Some(loss) = etcd::loss(&voters, &leaving) {
            bail!(loss);
        }
        if let Err(error) = quorum::move_leadership(api, &voters, &leaving).await {
            let warning = format!(
                "etcd did not hand its leadership over, and will hold an election: {error:#}"
            );
            self.session.access.operator.show(Event::Warning(&warning));
        }
        for member in &target.members {
            remove(api, member).await?;
        }
        Ok(())
    }
}

impl<'a> Executor<Task<'a>> for Remover<'a> {
    fn operation<'s>(&'s self, _: StepId, step: &'s Step<Task<'a>>) -> Operation<'s> {
        match step.task {
            Task::Drain(target) => Operation::new("drain", "cordon it and evict its pods", self.drain(target)).remedy_for(
                Cause::DrainStuck,
                "make room for them or relax their disruption budgets, then run the same command again; --no-drain ends them regardless",
            ),
            Task::Reroute(reroute) => {
                let title = match reroute {
                    Reroute { vip: None, .. } => "update its pod routes",
                    Reroute { routes: None, .. } => "update its VIP",
                    _ => "update its VIP and pod routes",
                };
                Operation::new("reroute", title, reroute::perform(self.session.fleet, reroute)).remedy("put that right, then run `kbundle apply`")
            }
            Task::LeaveEtcd(target) => Operation::new("leave-etcd", "take its member out of etcd", self.leave_etcd(target)),
            Task::Clean(target, host) => Operation::new("reset", "return it to how kbundle found it", self.clean(target, host))
                .remedy("put that right, then run the same command again; with --exclude, the host is left as it is"),
            Task::DeleteNode(target) => Operation::new("delete-node", "delete its Node", self.delete_node(target)),
        }
    }
}
