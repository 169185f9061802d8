//! Performs the steps of a removal.

use anyhow::{Result, bail};
use kbundle_planner::{
    kube::{admission::fence_name, etcd},
    plan::{
        Step, StepId,
        remove::{Target, Task, member_ids},
    },
};

use crate::{
    commands::{reroute, teardown::erase},
    kube::{self, admission, drain, etcd::remove, placement, quorum},
    operator::Event,
    runner::Executor,
    session::Session,
};

pub struct Remover<'a> {
    pub session: &'a Session<'a>,
    pub targets: &'a [Target<'a>],
    pub drained: &'a [&'a str],
    pub turns: drain::Turns,
}

impl Remover<'_> {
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
    async fn perform(&self, _: StepId, step: &Step<Task<'a>>) -> Result<()> {
        let Session {
            api, fleet, access, ..
        } = self.session;
        match step.task {
            Task::Drain(target) => {
                // Or its pods could move to the next to go.
                for name in self.drained {
                    drain::cordon(api, name).await?;
                }
                let drained = drain::drain(
                    api,
                    &target.name,
                    access.inventory.upgrade.drain_timeout,
                    placement::Stranded::Leave,
                    &self.turns,
                )
                .await;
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
            Task::Reroute(reroute) => reroute::perform(fleet, reroute).await,
            Task::LeaveEtcd(target) => self.leave_etcd(target).await,
            Task::Clean(target, host) => {
                erase(self.session, host).await?;
                admission::lift(api, &fence_name(&target.name)).await
            }
            Task::DeleteNode(target) => {
                if target.needs_fence(&fleet.hosts) {
                    admission::fence(api, &target.name).await?;
                }
                kube::delete_node(api, &target.name).await
            }
        }
    }

    fn remedy(&self, task: &Task<'a>, error: &anyhow::Error) -> Option<&'static str> {
        match task {
            Task::Drain(_) if error.is::<drain::Stuck>() => Some(
                "make room for them or relax their disruption budgets, then run the same command again; --no-drain ends them regardless",
            ),
            Task::Reroute(_) => Some("put that right, then run `kbundle apply`"),
            Task::Clean(..) => Some(
                "put that right, then run the same command again; with --exclude, the host is left as it is",
            ),
            _ => None,
        }
    }
}
