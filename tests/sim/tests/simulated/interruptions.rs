//! A failure and a kill at every step of a command, and then the same command or another.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kbundle_sim::{Command, Command::*, Fault, Moment, Release::*, Simulation};
use rayon::prelude::*;

/// Runs `follow` on what each failure and each kill has left.
fn after_each_fault(start: &Simulation, command: Command, follow: impl Fn(Simulation) + Sync) {
    let steps = start.clone().run(command).success().started.len();
    let faults = Vec::from_iter(
        (0..steps)
            .map(Moment::Step)
            .flat_map(|it| [Fault::Failure(it), Fault::Kill(it)]),
    );
    let attempt = |fault: Fault| {
        let mut cut = start.clone();
        // The engine tries some calls again.
        if !cut.run_with(command, Some(fault)).succeeded() {
            follow(cut);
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

/// What follows must be refused, fail, or leave the cluster sound. `Simulation` checks that.
/// After it, the first command must still get through, so that no order of commands is a dead end.
fn interrupt((start, command): (Simulation, Command), others: &[Command]) {
    after_each_fault(&start, command, |cut| {
        for other in [None].into_iter().chain(others.iter().map(Some)) {
            let mut next = cut.clone();
            let outcome = other.map(|&other| next.run(other));
            let is_superseded =
                matches!(other, Some(Reset | Restore)) && outcome.is_some_and(|it| it.succeeded());
            assert!(
                is_superseded || next.run(command).succeeded(),
                "it does not get through\n\n{}",
                next.log.join("\n")
            );
        }
    });
}

/// A command, and a fleet on which it has work to do.
fn case(command: Command) -> (Simulation, Command) {
    let mut simulation = Simulation::of(&["cp1", "cp2", "cp3", "w1"]);
    simulation.has_addon = true;
    if command != Apply(First) {
        simulation.run(Apply(First)).success();
        simulation.run(Backup).success();
    }
    match command {
        Adopt(_) => simulation.world.disown(),
        Renew => simulation.world.expire_certificates(),
        _ => {}
    }
    (simulation, command)
}

#[test]
fn an_install() {
    interrupt(case(Apply(First)), &[Status, Reset]);
}

#[test]
fn an_upgrade() {
    interrupt(case(Apply(Minor)), &[Status, Restore, Remove("cp3")]);
}

#[test]
fn a_change_of_settings() {
    let (mut simulation, _) = case(Status);
    simulation.settings = crate::GOOD_SETTINGS.into();
    interrupt((simulation, Apply(First)), &[Status]);
}

#[test]
fn a_delivery() {
    interrupt(case(Stage(Minor)), &[Status, Apply(Minor)]);
}

#[test]
fn an_adoption() {
    interrupt(case(Adopt(First)), &[Status, Apply(First), Renew]);
}

#[test]
fn a_renewal() {
    interrupt(case(Renew), &[Certs, Restore]);
}

#[test]
fn a_round_of_reboots() {
    let (start, _) = case(Reboot);
    interrupt((start.clone(), Reboot), &[Status, Apply(First)]);
    after_each_fault(&start, Reboot, |mut cut| {
        // Once the notes are being taken away, a rerun is a new round.
        let is_ending = cut
            .log
            .last()
            .is_some_and(|it| it.contains("finish-reboot"));
        cut.run(Reboot).success();
        let boots = Vec::from_iter(cut.world.hosts.iter().map(|it| it.boots));
        assert!(
            is_ending || boots == [1; 4],
            "{boots:?}\n{}",
            cut.log.join("\n")
        );
        cut.run(Status).success();
    });
}

#[test]
fn a_backup() {
    let (start, _) = case(Backup);
    // It makes a snapshot, and deletes it.
    for fault in (0..2)
        .map(Moment::Change)
        .flat_map(|it| [Fault::Failure(it), Fault::Kill(it)])
    {
        let mut cut = start.clone();
        cut.run_with(Backup, Some(fault));
        for command in [
            Apply(Minor),
            Stage(Minor),
            Renew,
            Remove("cp1"),
            Reset,
            Certs,
            Kubeconfig,
            Support,
        ] {
            cut.clone().run(command).success();
        }
        for command in [Backup, Restore, Status] {
            cut.run(command).success();
        }
    }
}

#[test]
fn a_restore() {
    interrupt(case(Restore), &[Status, Apply(First), Remove("w1")]);
}

#[test]
fn a_removal() {
    for name in ["cp2", "w1"] {
        interrupt(
            case(Remove(name)),
            &[Status, Apply(First), Backup, Restore, Reset],
        );
    }
}

#[test]
fn a_reset() {
    interrupt(case(Reset), &[Status, Apply(First), Restore]);
}

mod sweep {
    use super::*;

    const CHANGES: [Command; 10] = [
        Apply(First),
        Apply(Minor),
        Stage(Minor),
        Adopt(First),
        Renew,
        Reboot,
        Restore,
        Remove("cp2"),
        Remove("w1"),
        Reset,
    ];

    #[test]
    fn every_command_follows_every_other_and_the_remedies_lead_to_a_sound_cluster() {
        let mut reconfigured = case(Status).0;
        reconfigured.settings = crate::GOOD_SETTINGS.into();
        for (start, command) in CHANGES
            .map(case)
            .into_iter()
            .chain([(reconfigured, Apply(First))])
        {
            after_each_fault(&start, command, |cut| {
                for other in CHANGES
                    .into_iter()
                    .chain([Status, Certs, Backup, Kubeconfig, Support])
                {
                    let mut next = cut.clone();
                    next.run(other);
                    crate::remedies::recover(&mut next);
                }
            });
        }
    }
}
