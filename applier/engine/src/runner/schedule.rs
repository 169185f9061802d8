//! Starts every step as soon as what it waits for has ended and its limit has room.

use futures_util::{StreamExt, stream::FuturesUnordered};
use kbundle_planner::{
    Problem,
    plan::{Limit, Plan, Step, StepId, Work},
};

use crate::{
    operator::{Event, Operator},
    transport::Disconnected,
};

pub trait Executor<T> {
    async fn perform(&self, id: StepId, step: &Step<T>) -> anyhow::Result<()>;

    /// What to do about a step's failure.
    fn remedy(&self, _task: &T, _error: &anyhow::Error) -> Option<&'static str> {
        None
    }

    /// After Ctrl-C, takes back what must not stay. It gets a few seconds, and a second Ctrl-C ends it.
    async fn wind_up(&self) -> anyhow::Result<()> {
        Ok(())
    }

    /// What stays when [`Self::wind_up`] did not succeed.
    fn left_behind(&self) -> Option<Problem> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Waiting,
    Running,
    Done,
    /// It failed, or a step that it needs did.
    Lost,
    /// It is optional, and nobody consented. What needs it goes on.
    Declined,
}

/// `states` and `failures` are the caller's, so that they outlast an interruption.
pub async fn run<T: Work>(
    plan: &Plan<T>,
    executor: &impl Executor<T>,
    operator: &Operator,
    states: &mut [State],
    failures: &mut Vec<Problem>,
) {
    let mut in_use: Vec<Limit> = Vec::new();
    let mut disruption_failed = false;
    let mut running = FuturesUnordered::new();
    loop {
        for (id, step) in plan.steps.iter().enumerate() {
            if states[id] != State::Waiting {
                continue;
            }
            let has_ended = |id: &StepId| !matches!(states[*id], State::Waiting | State::Running);
            let has_room = |limit: Limit| {
                in_use.iter().filter(|&&used| used == limit).count() < limit.capacity()
            };
            // A change that broke one working node is not tried on the next.
            if step.needs.iter().any(|&need| states[need] == State::Lost)
                || (step.disruptive && disruption_failed && limit(step) != Some(Limit::Batch))
            {
                states[id] = State::Lost;
                operator.show(Event::Skipped(id));
            } else if step.needs.iter().chain(&step.after).all(has_ended)
                && limit(step).is_none_or(has_room)
            {
                states[id] = State::Running;
                in_use.extend(limit(step));
                operator.show(Event::Started(id));
                running.push(async move { (id, executor.perform(id, step).await) });
            }
        }
        let Some((id, result)) = running.next().await else {
            return;
        };
        let step = &plan.steps[id];
        if let Some(place) = in_use.iter().position(|&used| Some(used) == limit(step)) {
            in_use.swap_remove(place);
        }
        match result {
            Ok(()) => {
                states[id] = State::Done;
                operator.show(Event::Finished(id));
            }
            Err(error) => {
                states[id] = State::Lost;
                disruption_failed |= step.disruptive;
                operator.show(Event::Failed(id));
                failures.push(explain(&step.task, &error, executor));
            }
        }
    }
}

fn limit<T: Work>(step: &Step<T>) -> Option<Limit> {
    step.task
        .limit()
        .or(step.disruptive.then_some(Limit::Disruption))
}

fn explain<T: Work>(task: &T, error: &anyhow::Error, executor: &impl Executor<T>) -> Problem {
    let remedy = if error.is::<Disconnected>() {
        "bring the host or the network back, then run the same command again: it resumes"
    } else if format!("{error:#}")
        .to_lowercase()
        .contains("no space left")
    {
        "free some space on the host, then run the same command again"
    } else {
        executor
            .remedy(task, error)
            .unwrap_or("put that right, then run the same command again: it resumes")
    };
    task.host()
        .into_iter()
        .fold(Problem::new(task.describe().0, error, remedy), Problem::on)
}
