//! A run is cut off, and the next one has another inventory, bundle or `--limit`.

use kbundle_sim::{
    Command::{self, *},
    Fault::{self, *},
    Moment::{self, Change, Named},
    Release::*,
    Simulation,
};

use crate::GOOD_SETTINGS;

/// What the command leaves after a fault at each of its changes.
fn cuts(
    start: &Simulation,
    command: Command,
    fault: fn(Moment) -> Fault,
) -> impl Iterator<Item = Simulation> {
    (0..).map_while(move |before| {
        let mut cut = start.clone();
        cut.run_with(command, Some(fault(Change(before))));
        cut.world.was_struck().then_some(cut)
    })
}

#[track_caller]
fn has_verbosity(simulation: &mut Simulation, host: &str, wanted: Option<&str>) {
    let log = simulation.log.join("\n");
    let scheduler = simulation.world.host(host).pod("kube-scheduler");
    assert_eq!(scheduler.unwrap().flag("v"), wanted, "{log}");
}

#[test]
fn a_join_gets_the_settings_that_have_changed_since_it_began() {
    let mut start = Simulation::of(&["cp1", "cp2"]);
    start.run_with(Apply(First), Some(Failure(Named("join-control-plane"))));
    start.settings = GOOD_SETTINGS.into();
    for mut cut in cuts(&start, Apply(First), Kill) {
        cut.settings.clear();
        cut.run(Apply(First)).success();
        has_verbosity(&mut cut, "cp2", None);
    }
    start.run(Apply(First)).success();
    has_verbosity(&mut start, "cp2", Some("2"));
}

#[test]
fn changed_settings_arrive_wherever_their_first_run_was_killed() {
    let mut start = Simulation::installed(&["cp1"]);
    start.settings = GOOD_SETTINGS.into();
    for mut cut in cuts(&start, Apply(First), Kill) {
        cut.run(Apply(First)).success();
        has_verbosity(&mut cut, "cp1", Some("2"));
    }
}

#[test]
fn an_upgrade_takes_its_snapshot_only_before_the_first_control_plane() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3"]);
    let first = simulation.run_with(Apply(Patch), Some(Failure(Named("switch"))));
    assert!(first.started.contains(&"snapshot"));
    let second = simulation.run(Apply(Patch)).success();
    assert!(!second.started.contains(&"snapshot"));
}

/// The model judges each success by every component's version.
#[test]
fn an_upgrade_can_be_given_up_anywhere() {
    let start = Simulation::installed(&["cp1", "w1"]);
    for mut cut in cuts(&start, Apply(Patch), Kill) {
        assert!(cut.run(Apply(First)).succeeded(), "{}", cut.log.join("\n"));
    }
}

#[test]
fn a_mounted_file_that_comes_with_an_upgrade_is_where_the_upgrade_is() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut start = Simulation::of(&["cp1", "cp2"]);
    start.settings = format!(
        "cluster.api-server.files = [{{ from = {:?}, to = '/etc/policy' }}]",
        file.path()
    );
    std::fs::write(&file, "old").unwrap();
    start.run(Apply(First)).success();
    std::fs::write(&file, "new").unwrap();
    for mut cut in cuts(&start, Apply(Patch), Failure) {
        let log = cut.log.join("\n");
        for name in ["cp1", "cp2"] {
            let host = cut.world.host(name);
            let is_old = host
                .pod("kube-apiserver")
                .unwrap()
                .image
                .ends_with(First.kubernetes());
            assert!(
                !is_old || host.text("/etc/policy") == Some("old"),
                "{name}\n{log}"
            );
        }
        cut.run(Apply(Patch)).success();
        assert_eq!(cut.world.host("cp2").text("/etc/policy"), Some("new"));
    }
}

#[test]
fn a_renewal_passes_over_only_the_hosts_that_it_has_done() {
    let mut simulation = Simulation::installed(&["cp1", "w1"]);
    simulation.limit = vec!["w1"];
    simulation.run_with(Renew, Some(Kill(Named("renew-kubelet"))));
    simulation.limit.clear();
    assert!(simulation.run(Renew).success().started.contains(&"renew"));

    let restarts =
        |plan: kbundle_sim::Outcome| plan.steps.iter().filter(|it| it.disruptive).count();
    let mut left = Vec::from_iter(cuts(&simulation, Renew, Kill).map(|mut cut| {
        let plan = cut.plan(Renew);
        cut.run(Renew).success();
        cut.run(Certs).success();
        restarts(plan)
    }));
    left.dedup();
    assert_eq!(left[..4], [4, 2, 1, 0]);
}

#[test]
fn apply_finishes_a_renewal_that_was_cut_off() {
    let mut simulation = Simulation::installed(&["cp1"]);
    simulation.run_with(Renew, Some(Kill(Named("renew"))));
    let status = simulation.run(Status);
    assert!(
        status.to_string().contains("`kbundle certs --renew`"),
        "{status}"
    );
    assert!(
        simulation
            .run(Apply(First))
            .success()
            .started
            .contains(&"renew")
    );
    simulation.run(Status).success();
}

#[test]
fn a_restore_deletes_no_bundle() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "w1"]);
    simulation.run(Backup).success();
    simulation.run(Apply(Patch)).success();
    simulation.settings = "upgrade.keep = 0".into();
    let outcome = simulation.run(Restore).success();
    assert!(!outcome.started.contains(&"collect"));
    assert!(simulation.run(Apply(First)).started.contains(&"collect"));
}

#[test]
fn a_control_plane_that_is_wiped_before_its_turn_holds_up_no_worker() {
    let start = Simulation::installed(&["cp1", "cp2", "cp3", "w1"]);
    let steps = start.clone().run(Apply(Minor)).started;
    let last = steps
        .iter()
        .rposition(|it| *it == "upgrade-control-plane")
        .unwrap();
    let mut simulation = start;
    simulation.run_with(Apply(Minor), Some(Kill(Moment::Step(last))));
    simulation.world.wipe("cp3");
    simulation.run(Apply(Minor)).success();
}

#[test]
fn a_join_gets_the_key_that_was_rotated_since_it_began() {
    let mut start = Simulation::of(&["cp1", "cp2"]);
    start.run_with(Apply(First), Some(Kill(Named("join-etcd"))));
    start.run(Rotate).success();
    // Its kubelet had started, and with it an API server that has the former key.
    let second = start.world.host("cp2");
    second.write("/var/lib/kubelet/config.yaml", "");
    second.active.insert("kubelet.service".to_owned());
    assert!(second.runs("kube-apiserver"));
    for mut cut in cuts(&start, Apply(First), Kill) {
        cut.run(Apply(First)).success();
    }
}
