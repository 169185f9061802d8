//! A failure and a kill at every step of a command, and then the same command or another.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kbundle_sim::{Command, Command::*, Fault, Moment, Release::*, Simulation};
use rayon::prelude::*;

/// What follows must be refused, fail, or leave the cluster sound. `Simulation` checks that.
/// After it, the first command must still get through, so that no order of commands is a dead end.
fn interrupt(start: &Simulation, command: Command, others: &[Command]) {
    let steps = start.clone().run(command).success().started.len();
    let faults = Vec::from_iter(
        (0..steps)
            .map(Moment::Step)
            .flat_map(|it| [Fault::Failure(it), Fault::Kill(it)]),
    );
    let attempt = |fault: Fault| {
        let mut cut = start.clone();
        // The engine tries some calls again.
        if cut.run_with(command, Some(fault)).succeeded() {
            return;
        }
        for other in [None].into_iter().chain(others.iter().map(Some)) {
            let mut next = cut.clone();
            let outcome = other.map(|&other| next.run(other));
            let is_superseded =
                matches!(other, Some(Reset | Restore)) && outcome.is_some_and(|it| it.succeeded());
            if !is_superseded {
                assert!(
                    next.run(command).succeeded(),
                    "it does not get through\n\n{}",
                    next.log.join("\n")
                );
            }
        }
    };
    let message = |&fault: &Fault| {
        let panic = catch_unwind(AssertUnwindSafe(|| attempt(fault))).err()?;
        Some(
            panic
                .downcast_ref()
                .cloned()
                .unwrap_or(format!("{fault:?} panicked")),
        )
    };
    let failures: Vec<String> = faults.par_iter().filter_map(message).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n-----\n"));
}

fn backed_up() -> Simulation {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3", "w1"]);
    simulation.run(Backup).success();
    simulation
}

#[test]
fn an_install() {
    interrupt(
        &Simulation::of(&["cp1", "cp2", "w1"]),
        Apply(First),
        &[Status, Reset],
    );
}

#[test]
fn an_upgrade() {
    interrupt(
        &backed_up(),
        Apply(Minor),
        &[Status, Restore, Remove("cp3")],
    );
}

#[test]
fn a_restore() {
    interrupt(&backed_up(), Restore, &[Status, Apply(First), Remove("w1")]);
}

#[test]
fn a_removal() {
    for name in ["cp2", "w1"] {
        interrupt(
            &backed_up(),
            Remove(name),
            &[Status, Apply(First), Backup, Restore, Reset],
        );
    }
}

#[test]
fn a_reset() {
    interrupt(&backed_up(), Reset, &[Status, Apply(First), Restore]);
}
