//! Gets each host the packs that it lacks: over SSH, or from another host.

mod link;
mod relay;
mod transfer;

use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

use anyhow::Result;
use kbundle_planner::{
    diff::NodeDiff,
    model::{DesiredState, Goal},
    plan::{
        Plan, StepId,
        apply::{Action, Task},
    },
};
use kbundle_protocol::{ClosePacks, KeepAgent, KeepContents};
use link::Link;
use relay::Relay;
use transfer::Transfer;

use super::context::{ApplyContext, time_for};
use crate::{runner::Delivered, transport::Agent};

/// What a run's deliveries share.
#[derive(Default)]
pub struct Delivery<'a> {
    link: Link,
    relay: Relay<'a>,
    /// Nothing gets installed, so the agent is kept for the run that follows.
    staging: bool,
    /// When any host last got any bytes.
    last_arrival: Cell<Option<Instant>>,
    finished: RefCell<Vec<(StepId, Delivered)>>,
}

impl<'a> Delivery<'a> {
    pub fn of(desired: &DesiredState, plan: &Plan<Task<'a>>, goal: Goal) -> Result<Self> {
        let receivers = plan.steps.iter().filter_map(|step| match step.task {
            Task::OnHost(host, Action::Deliver) => Some(host),
            _ => None,
        });
        let receivers: Vec<_> = receivers.collect();
        let settings = desired.inventory.relay;
        let (link, relay) = match settings.enabled {
            true => (
                Link::default(),
                Relay::among(&receivers, settings.port.get())?,
            ),
            false => (Link::carrying(&receivers), Relay::default()),
        };
        Ok(Self {
            link,
            relay,
            staging: goal == Goal::Stage,
            last_arrival: Cell::default(),
            finished: RefCell::default(),
        })
    }

    /// In the plan's order.
    pub fn finished(&self) -> Vec<Delivered> {
        let mut finished = self.finished.take();
        finished.sort_by_key(|&(step, _)| step);
        finished
            .into_iter()
            .map(|(_, delivered)| delivered)
            .collect()
    }
}

pub async fn deliver(run: &ApplyContext<'_>, step: StepId, host: &NodeDiff<'_>) -> Result<()> {
    let mut delivered = Delivered {
        host: host.node.name.to_string(),
        ..Delivered::default()
    };
    let result = receive(run, step, host, &mut delivered).await;
    run.delivery.finished.borrow_mut().push((step, delivered));
    result
}

async fn receive(
    run: &ApplyContext<'_>,
    step: StepId,
    host: &NodeDiff<'_>,
    delivered: &mut Delivered,
) -> Result<()> {
    let agent = run.agent(host.node);
    if let Some(bundle) = run.source.media.filter(|_| !host.packs.is_empty()) {
        let received = Transfer::new(run, bundle, step, host, delivered)
            .complete()
            .await;
        if received.is_err() {
            // Those who take from it turn to SSH at once.
            close_unattended(agent);
        }
        run.delivery.relay.leave(run, host.node);
        received?;
    }
    let keep = KeepContents {
        bundle: run.source.id,
        share: host.artifacts.share(),
    };
    agent
        .send(keep, &run.source.contents, time_for(host))
        .await?;
    if run.delivery.staging {
        agent.call(KeepAgent {}).await?;
    }
    Ok(())
}

/// Nobody waits for the answer, as the host may have stalled. If this fails, the agent's end does the same.
pub fn close_unattended(agent: &Agent) {
    drop(agent.call_at_length(ClosePacks { suspect: false }));
}
