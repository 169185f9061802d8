//! Random histories of commands, faults and mistakes. One that fails is shrunk, and printed.

use kbundle_sim::{
    Command::{self, *},
    Fault, Moment, Release, Simulation,
};
use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use rayon::prelude::*;

use crate::{FIVE, GOOD_SETTINGS, IDLE_CONTROLLERS, remedies::recover};

#[derive(Debug, Clone, Copy)]
enum Event {
    Run(Command, Option<Fault>),
    PowerOff(&'static str),
    PowerOn,
    Wipe(&'static str),
    List(&'static str),
    SwapAddresses([&'static str; 2]),
    Expire,
    Renumber(&'static [&'static str]),
    FillEtcd,
    /// The next `apply` has this `--limit`.
    Limit(&'static str),
    Settings(&'static str),
}

fn event() -> impl Strategy<Value = Event> {
    let host = || select(&FIVE[..]);
    let command = prop_oneof![
        4 => select(&Release::ALL[..]).prop_map(Apply),
        3 => host().prop_map(Remove),
        2 => select(&[Rotate, Rotate, Repair(Release::First), Readdress, RestoreFrom("cp1"), RestoreFrom("cp2"), Grant("view"), Grant("edit"), Revoke][..]),
        5 => select(&[Status, Backup, Restore, Restore, Reset, Renew, Reboot, Stage(Release::Patch), Adopt(Release::First)][..]),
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
        1 => host().prop_map(Event::Limit),
        1 => select(&[Event::Renumber(&FIVE), Event::Renumber(&["cp2"]), Event::Renumber(&["w1"]), Event::FillEtcd][..]),
        1 => select(&[Event::Expire, Event::Settings(GOOD_SETTINGS), Event::Settings(IDLE_CONTROLLERS)][..]),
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
                    .is_some_and(|it| it.stage == kbundle_protocol::Stage::Done)
            };
            simulation.swapped = simulation
                .swapped
                .filter(|both| both.iter().all(|name| has_joined(name)));
            let limit = std::mem::take(&mut simulation.limit);
            if matches!(command, Apply(_)) {
                simulation.limit = limit
                    .into_iter()
                    .filter(|it| simulation.listed.contains(it))
                    .collect();
            }
            simulation.run_with(command, fault);
            simulation.limit.clear();
        }
        Event::PowerOff(name) => simulation.world.host(name).power_off(),
        Event::PowerOn => simulation.world.power_on(),
        Event::Wipe(name) => simulation.world.wipe(name),
        Event::List(name) if !simulation.listed.contains(&name) => simulation.listed.push(name),
        Event::List(_) => {}
        Event::Expire => simulation.world.expire_certificates(),
        Event::Renumber(names) => names
            .iter()
            .for_each(|name| simulation.world.renumber(name)),
        Event::FillEtcd => simulation.world.fill_etcd(),
        Event::Limit(name) => simulation.limit = vec![name],
        Event::Settings(lines) => simulation.settings = lines.into(),
        Event::SwapAddresses(both) => simulation.swapped = Some(both),
    }
}

/// `KBUNDLE_HISTORY_SEED` gives other histories.
fn explore(histories: u32) {
    const SHARES: u32 = 8;
    let mut start = Simulation::of(&FIVE);
    start.listed.pop();
    start.has_addon = true;
    start.run(Apply(Release::First)).success();
    start.run(Backup).success();
    let seed = std::env::var("KBUNDLE_HISTORY_SEED").unwrap_or_default();
    let share = |share: u32| {
        let seed = kbundle_bundles::Digest::of(format!("{seed} {share}"));
        let config = Config {
            cases: histories / SHARES,
            failure_persistence: None,
            max_shrink_iters: 30,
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
    explore(2000);
}

mod sweep {
    #[test]
    fn nor_do_ten_thousand() {
        super::explore(10_000);
    }
}
