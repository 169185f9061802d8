//! Random histories of commands, faults and mistakes. One that fails is shrunk, and printed.

use kbundle_protocol::Stage;
use kbundle_sim::{
    Command::{self, *},
    Fault, Moment, Outcome, Release, Simulation,
};
use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use rayon::prelude::*;

use crate::FIVE;

#[derive(Debug, Clone, Copy)]
enum Event {
    Run(Command, Option<Fault>),
    PowerOff(&'static str),
    PowerOn,
    Wipe(&'static str),
    List(&'static str),
    SwapAddresses([&'static str; 2]),
}

fn event() -> impl Strategy<Value = Event> {
    let host = || select(&FIVE[..]);
    let command = prop_oneof![
        4 => select(&Release::ALL[..]).prop_map(Apply),
        3 => host().prop_map(Remove),
        4 => select(&[Status, Backup, Restore, Restore, Reset][..]),
    ];
    let moment = || (0..90usize).prop_map(Moment::Change);
    let fault = prop_oneof![
        Just(None),
        moment().prop_map(|it| Some(Fault::Kill(it))),
        moment().prop_map(|it| Some(Fault::Failure(it)))
    ];
    prop_oneof![
        12 => (command, fault).prop_map(|(command, fault)| Event::Run(command, fault)),
        2 => host().prop_map(Event::PowerOff),
        1 => Just(Event::PowerOn),
        1 => host().prop_map(Event::Wipe),
        2 => host().prop_map(Event::List),
        1 => [host(), host()].prop_map(Event::SwapAddresses),
    ]
}

fn live_through(simulation: &mut Simulation, event: Event) {
    if !matches!(event, Event::Run(..)) {
        simulation.log.push(format!("{event:?}"));
    }
    match event {
        Event::Run(command, fault) => {
            // For a host that has yet to join, another name is no mistake.
            let world = &mut simulation.world;
            let mut has_joined = |name| {
                world
                    .host(name)
                    .receipt
                    .membership
                    .as_ref()
                    .is_some_and(|it| it.stage == Stage::Done)
            };
            simulation.swapped = simulation
                .swapped
                .filter(|both| both.iter().all(|name| has_joined(name)));
            simulation.run_with(command, fault);
        }
        Event::PowerOff(name) => simulation.world.host(name).power_off(),
        Event::PowerOn => FIVE
            .into_iter()
            .for_each(|name| simulation.world.host(name).power_on()),
        Event::Wipe(name) => simulation.world.wipe(name),
        Event::List(name) if !simulation.listed.contains(&name) => simulation.listed.push(name),
        Event::List(_) => {}
        Event::SwapAddresses(both) => simulation.swapped = Some(both),
    }
}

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
                .find(|it| says(&it.bundle().id().short()))
                .map(Apply),
            Some(name) if says("`kbundle remove") => Some(Remove(name)),
            _ if says("`kbundle restore") && !has_tried_restore => Some(Restore),
            _ if says("`kbundle reset") => Some(Reset),
            _ if says("run the same command again") || says("`kbundle apply") => {
                Some(Apply(release))
            }
            _ => None,
        }
    })
}

/// With the hosts on and the inventory right, the remedies must lead to a cluster that works.
fn recover(simulation: &mut Simulation) {
    live_through(simulation, Event::PowerOn);
    simulation.swapped = None;
    let (mut release, mut command) = (Release::First, Apply(Release::First));
    for _ in 0..12 {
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
        command = match (outcome.succeeded(), command) {
            (true, Apply(_)) => return,
            (true, _) => Apply(release),
            (false, _) => {
                match advice(&outcome, release, command == Restore && outcome.was_refused) {
                    Some(next) => next,
                    None => break,
                }
            }
        };
    }
    panic!("the remedies lead nowhere\n\n{}", simulation.log.join("\n"));
}

/// `KBUNDLE_HISTORY_SEED` gives other histories.
fn explore(histories: u32) {
    const SHARES: u32 = 8;
    let mut start = Simulation::of(&FIVE);
    start.listed.pop();
    start.run(Apply(Release::First)).success();
    start.run(Backup).success();
    let seed = std::env::var("KBUNDLE_HISTORY_SEED").unwrap_or_default();
    let share = |share: u32| {
        let seed = kbundle_bundles::Digest::of(format!("{seed} {share}"));
        let config = Config {
            cases: histories / SHARES,
            failure_persistence: None,
            max_shrink_iters: 12,
            ..Config::default()
        };
        let mut runner = TestRunner::new_with_rng(
            config,
            TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_bytes()),
        );
        let result = runner.run(&prop::collection::vec(event(), 1..6), |history| {
            let mut simulation = start.clone();
            history
                .into_iter()
                .for_each(|event| live_through(&mut simulation, event));
            recover(&mut simulation);
            Ok(())
        });
        result.err().map(|error| error.to_string())
    };
    let failures: Vec<_> = (0..SHARES).into_par_iter().filter_map(share).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn none_loses_data_or_ends_in_a_dead_end() {
    explore(400);
}
