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
        Repair(_) => simulation.world.fill_etcd(),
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
fn a_restore_from_the_last_control_plane_loses_nothing() {
    let (mut start, _) = case(Status);
    start.run(Apply(Patch)).success();
    start.world.write_data("late");
    ["cp1", "cp3"]
        .into_iter()
        .for_each(|name| start.world.wipe(name));
    after_each_fault(&start, RestoreFrom("cp2"), |mut cut| {
        // One that was cut off at its very end has left nothing to do.
        if !cut.run(RestoreFrom("cp2")).succeeded() {
            cut.run(Status).success();
        }
        assert!(cut.world.has_datum("late"), "{}", cut.log.join("\n"));
    });
}

#[test]
fn a_full_etcds_repair() {
    let (start, repair) = case(Repair(First));
    assert!(start.plan(Apply(First)).was_refused);
    interrupt((start, repair), &[Status]);
}

#[test]
fn a_change_of_role() {
    let (mut start, _) = case(Status);
    start.run(Grant("view")).success();
    interrupt((start, Grant("edit")), &[Revoke]);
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

    #[test]
    fn a_rotation_and_the_backup_from_before_it() {
        let (start, _) = case(Rotate);
        interrupt((start.clone(), Rotate), &[Status, Apply(Patch), Restore]);
        // One that was created without a key of kbundle's.
        let mut plain = Simulation::of(&["cp1", "cp2", "cp3", "w1"]);
        plain.settings = "cluster.api-server.args.encryption-provider-config = ''".into();
        plain.run(Apply(First)).success();
        assert!(plain.run(Rotate).was_refused);
        plain.settings.clear();
        plain.run(Apply(First)).success();
        assert_eq!(plain.world.keys_in_use(), [String::new()].into());
        after_each_fault(&plain, Rotate, |mut cut| {
            let keys = cut.world.keys_in_use();
            assert!(keys.len() == 1 || !cut.run(Status).succeeded());
            let again = cut.run(Rotate);
            if again.was_refused {
                assert!(again.to_string().contains("`kbundle apply`"), "{again}");
                cut.run(Apply(First)).success();
                cut.run(Rotate).success();
            }
            cut.run(Status).success();
        });
    }

    #[test]
    fn a_move() {
        for names in [&["cp1", "cp2", "cp3", "w1"][..], &["cp1"], &["w1"]] {
            let (mut start, _) = case(Readdress);
            names.iter().for_each(|name| start.world.renumber(name));
            assert!(
                start.plan(Apply(First)).problems[0]
                    .remedy
                    .contains("kbundle readdress")
            );
            after_each_fault(&start, Readdress, |mut cut| {
                cut.run(Status);
                cut.run(Readdress).success();
                cut.run(Status).success();
                assert!(
                    cut.plan(Apply(First)).steps.is_empty(),
                    "{}",
                    cut.log.join("\n")
                );
            });
        }
    }

    const CHANGES: [Command; 11] = [
        Apply(First),
        Apply(Minor),
        Stage(Minor),
        Adopt(First),
        Renew,
        Reboot,
        Rotate,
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
