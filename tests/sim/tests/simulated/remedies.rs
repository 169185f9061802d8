//! Follows errors' remedies as an operator would.

use kbundle_sim::{
    Command::{self, *},
    Outcome, Release, Simulation,
};

use crate::FIVE;

/// The command that an operator would take from the first remedy that names one.
fn advice(outcome: &Outcome, release: Release, has_tried_restore: bool) -> Option<Command> {
    outcome.problems.iter().find_map(|problem| {
        let says = |words: &str| problem.remedy.contains(words);
        let named = |name: &&str| {
            says(&format!("`kbundle remove {name}`")) || problem.hosts.iter().any(|it| it == name)
        };
        let later = Release::ALL
            .into_iter()
            .find(|it| *it != release && problem.cause.contains(it.kubernetes()));
        match FIVE.into_iter().find(named) {
            _ if says("apply a bundle of") || says("bundle of the cluster's version") => {
                later.map(Apply)
            }
            _ if says("the bundle that began it") => Release::ALL
                .into_iter()
                .find(|it| {
                    [it.bundle(), it.with_addon()]
                        .iter()
                        .any(|it| says(&it.id().short()))
                })
                .map(Apply),
            _ if says("run `kbundle rotate") => Some(Rotate),
            _ if says("run `kbundle readdress`") => Some(Readdress),
            _ if says("`kbundle apply --repair`") => Some(Repair(release)),
            _ if says("`kbundle certs") => Some(Renew),
            _ if says("`kbundle adopt") => Some(Adopt(release)),
            Some(name) if says("`kbundle remove") => Some(Remove(name)),
            _ if says("`kbundle restore") && !has_tried_restore => Some(Restore),
            _ if says("`kbundle reset") => Some(Reset),
            _ if says("run the same command again") || says("`kbundle apply") => {
                Some(Apply(release))
            }
            _ if says("`kbundle status`") => Some(Status),
            _ => None,
        }
    })
}

/// With the hosts on and the inventory right, the remedies must lead to a cluster that works.
pub fn recover(simulation: &mut Simulation) {
    simulation.world.power_on();
    simulation.swapped = None;
    simulation.limit.clear();
    simulation.settings.clear();
    let (mut release, mut command) = (Release::First, Apply(Release::First));
    for _ in 0..14 {
        release = if let Apply(release) = command {
            release
        } else {
            release
        };
        let outcome = simulation.run(command);
        // An inventory of a cluster that has ended is not modelled, so a new disk stands for that reset.
        let left_over = outcome
            .problems
            .iter()
            .find(|it| it.remedy.contains("an inventory of its own cluster"));
        if let Some(problem) = left_over {
            problem
                .hosts
                .iter()
                .for_each(|name| simulation.world.wipe(name));
            continue;
        }
        if outcome
            .problems
            .iter()
            .any(|it| it.remedy.contains("give it its former address"))
        {
            simulation.world.give_former_addresses();
            command = Apply(release);
            continue;
        }
        let waiting = outcome
            .problems
            .iter()
            .find(|it| it.remedy.contains("finish it first, with --exclude"));
        if let Some(problem) = waiting {
            simulation.limit = Vec::from_iter(
                simulation
                    .listed
                    .iter()
                    .copied()
                    .filter(|name| !problem.hosts.iter().any(|it| it == name)),
            );
            simulation.run(command);
            simulation.limit.clear();
            continue;
        }
        command = match (outcome.succeeded(), command) {
            (true, Apply(_)) if outcome.left.is_empty() => return,
            (true, _) => Apply(release),
            (false, _) => {
                match advice(&outcome, release, command == Restore && outcome.was_refused) {
                    Some(next) => {
                        let is_costly = matches!(next, Reset | Restore) && command != Restore;
                        assert!(
                            !is_costly || simulation.may_lose_data(),
                            "{next:?} is advised for a cluster that serves\n\n{}",
                            simulation.log.join("\n")
                        );
                        next
                    }
                    None => break,
                }
            }
        };
    }
    panic!("the remedies lead nowhere\n\n{}", simulation.log.join("\n"));
}
