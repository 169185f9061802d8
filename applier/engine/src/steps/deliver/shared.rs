//! What a run's deliveries share.

use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

use anyhow::Result;
use kbundle_planner::{
    model::DesiredState,
    plan::{
        Plan, StepId,
        apply::{Action, Task},
    },
};

use super::{arrivals::Arrivals, link::Link, relay::Relay};
use crate::runner::Delivered;

/// What a run's deliveries share.
#[derive(Default)]
pub struct Delivery<'a> {
    pub arrivals: Arrivals,
    pub link: Link,
    pub relay: Relay<'a>,
    /// Nothing gets installed, so the agent is kept for the run that follows.
    pub staging: bool,
    /// When any host last got any bytes.
    pub last_arrival: Cell<Option<Instant>>,
    pub finished: RefCell<Vec<(StepId, Delivered)>>,
}

impl<'a> Delivery<'a> {
    pub fn of(desired: &DesiredState, plan: &Plan<Task<'a>>) -> Result<Self> {
        let receivers = plan.steps.iter().filter_map(|step| match step.task {
            Task::OnHost(diff, Action::Deliver) => Some(diff),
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
            arrivals: Arrivals::at(receivers.iter().map(|it| it.node.id())),
            link,
            relay,
            staging: false,
            last_arrival: Cell::default(),
            finished: RefCell::default(),
        })
    }

    /// What each host got, in the plan's order.
    pub fn finished(&self) -> Vec<Delivered> {
        let mut finished = self.finished.take();
        finished.sort_by_key(|&(step, _)| step);
        finished
            .into_iter()
            .map(|(_, delivered)| delivered)
            .collect()
    }
}
