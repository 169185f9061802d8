//! Starts every step as soon as what it waits for has ended and its limit has room.

use futures_util::{StreamExt, stream::FuturesUnordered};
use kbundle_planner::{
    Problem,
    plan::{Limit, Plan, Step, StepId, Work},
};

use super::operation::{Executor, Operation};
use crate::{
    operator::{Event, Operator},
    wait,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Waiting,
    Running,
    Done,
    Failed,
    /// A step that it needs has failed.
    Skipped,
    /// It is optional, and nobody consented. What needs it goes on.
    Declined,
}

/// Runs a plan's steps. `states` and `failures` are the caller's, so that they outlast an interruption.
pub async fn run<T: Work>(
    plan: &Plan<T>,
    declined: &[StepId],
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
            if step
                .needs
                .iter()
                .any(|&need| matches!(states[need], State::Failed | State::Skipped))
                || (step.disruptive && disruption_failed && limit(step) != Some(Limit::Batch))
            {
                states[id] = State::Skipped;
                operator.show(Event::Skipped(id));
            } else if !step.needs.iter().chain(&step.after).all(has_ended) {
                continue;
            } else if declined.contains(&id) {
                // Only now, since what follows it counts on what came before it.
                states[id] = State::Declined;
                operator.show(Event::Skipped(id));
            } else if limit(step).is_none_or(has_room) {
                states[id] = State::Running;
                in_use.extend(limit(step));
                let operation = executor.operation(id, step);
                running.push(async move { (id, perform(id, operation, operator).await) });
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
            None => {
                states[id] = State::Skipped;
                operator.show(Event::Skipped(id));
            }
            Some(Ok(())) => {
                states[id] = State::Done;
                operator.show(Event::Finished(id));
            }
            Some(Err(problem)) => {
                states[id] = State::Failed;
                disruption_failed |= step.disruptive;
                operator.show(Event::Failed(id));
                failures.push(step.task.host().into_iter().fold(problem, Problem::on));
            }
        }
    }
}

/// `None` if the step never got ready.
async fn perform(
    id: StepId,
    operation: Operation<'_>,
    operator: &Operator,
) -> Option<Result<(), Problem>> {
    if let Some(ready) = operation.ready {
        ready.await.then_some(())?;
    }
    operator.show(Event::Started(id));
    let explain = |error| Problem::of_step(operation.name, &error, operation.remedies.of(&error));
    Some(
        wait::as_step(operator, id, operation.effect)
            .await
            .map_err(explain),
    )
}

fn limit<T: Work>(step: &Step<T>) -> Option<Limit> {
    step.task
        .limit()
        .or(step.disruptive.then_some(Limit::Disruption))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::operator::Console;

    struct Fails(bool);
    struct Quiet;

    impl Work for Fails {
        fn host(&self) -> Option<String> {
            None
        }
    }

    impl Executor<Fails> for Quiet {
        fn operation<'s>(&'s self, _: StepId, step: &'s Step<Fails>) -> Operation<'s> {
            Operation::new("step", "", async {
                anyhow::ensure!(!step.task.0, "it failed");
                Ok(())
            })
        }
    }

    impl Console for Quiet {
        fn show(&self, _: Event<'_>) {}
        fn confirm(&self, _: &str) -> Option<bool> {
            None
        }
        fn ask_secret(&self, _: &str) -> Option<String> {
            None
        }
    }

    #[tokio::test]
    async fn what_follows_a_declined_step_depends_on_what_came_before_it() {
        for (fails, expected) in [
            (false, [State::Done, State::Declined, State::Done]),
            (true, [State::Failed, State::Skipped, State::Skipped]),
        ] {
            let mut plan = Plan::default();
            let first = plan.add(Fails(fails), []);
            let declined = plan.add(Fails(true), [Some(first)]);
            plan.add(Fails(false), [Some(declined)]);
            let mut states = [State::Waiting; 3];
            run(
                &plan,
                &[declined],
                &Quiet,
                &Operator(Arc::new(Quiet)),
                &mut states,
                &mut Vec::new(),
            )
            .await;
            assert_eq!(states, expected);
        }
    }
}
