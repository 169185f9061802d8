//! Orders of commands that need a particular answer.

use kbundle_protocol::Unfinished;
use kbundle_sim::{
    Command::{self, *},
    Fault::*,
    Moment::{Change, Named, Step},
    Release::*,
    Simulation,
};
use serde_json::json;

use crate::{FIVE, IDLE_CONTROLLERS, remedies::recover};

fn backed_up(names: &[&'static str]) -> Simulation {
    let mut simulation = Simulation::installed(names);
    simulation.world.write_data("before");
    simulation.run(Backup).success();
    simulation
}

#[track_caller]
fn is_refused(simulation: &mut Simulation, command: Command, remedy: &str) {
    let outcome = simulation.run(command);
    assert!(
        outcome.was_refused && outcome.problems.iter().all(|it| it.remedy.contains(remedy)),
        "{outcome}"
    );
}

#[test]
fn a_restore_that_etcds_image_cannot_do_leaves_the_cluster_serving() {
    let mut simulation = backed_up(&["cp1"]);
    simulation.world.host("cp1").lacks_etcd_tools = true;
    let outcome = simulation.run(Restore);
    assert!(
        outcome.problems[0].cause.contains("has no etcdutl"),
        "{outcome}"
    );
    simulation.run(Status).success();
}

#[test]
fn a_full_etcd_is_relieved_before_a_wiped_control_plane_joins_again() {
    let mut simulation = backed_up(&["cp1", "cp2", "cp3"]);
    simulation.world.wipe("cp1");
    simulation.world.fill_etcd();
    simulation.run(Repair(First)).success();
}

#[test]
fn a_restore_ends_an_unfinished_upgrade() {
    let mut simulation = backed_up(&["cp1", "w1"]);
    simulation.run_with(Apply(Minor), Some(Kill(Named("upgrade-control-plane"))));
    assert!(!simulation.world.host("cp1").receipt.unfinished.is_empty());
    simulation.run(Restore).success();
    assert!(simulation.plan(Apply(First)).success().steps.is_empty());
}

#[test]
fn apply_makes_no_cluster_in_the_middle_of_a_restore() {
    let cut_off = |moment| {
        let mut simulation = backed_up(&["cp1"]);
        simulation.run_with(Restore, Some(Kill(moment)));
        simulation
    };
    let is_set_aside = |it: &Simulation| it.world.hosts[0].receipt.membership.is_none();
    let first = (0..100)
        .map(Change)
        .map(cut_off)
        .find(is_set_aside)
        .unwrap();
    for mut simulation in [
        first,
        cut_off(Named("restore-etcd")),
        cut_off(Named("init")),
    ] {
        is_refused(&mut simulation, Apply(First), "`kbundle restore`");
        simulation.run(Restore).success();
        assert!(simulation.world.has_datum("before"));
    }
}

#[test]
fn a_restore_that_apply_has_finished_can_be_made_again() {
    let mut simulation = backed_up(&["cp1", "cp2", "w1"]);
    simulation.run_with(Restore, Some(Kill(Named("reconnect"))));
    simulation.run(Apply(First)).success();
    simulation.world.write_data("after");
    simulation.run(Restore).success();
    assert!(simulation.world.has_datum("before") && !simulation.world.has_datum("after"));
}

#[test]
fn a_worker_that_has_joined_again_gets_the_backups_pod_range() {
    let mut simulation = backed_up(&["cp1", "w1"]);
    let range = simulation.world.host("w1").pod_range();
    simulation.run(Remove("w1")).success();
    simulation.listed.push("w1");
    simulation.run(Apply(First)).success();
    assert_ne!(simulation.world.host("w1").pod_range(), range);
    simulation.run(Restore).success();
    assert_eq!(simulation.world.host("w1").pod_range(), range);
}

#[test]
fn apply_undoes_a_removal_until_the_node_has_left_etcd() {
    let mut simulation = backed_up(&["cp1", "cp2", "cp3", "w1"]);
    simulation.run_with(Remove("cp2"), Some(Kill(Named("reroute"))));
    simulation.run(Apply(First)).success();

    simulation.run_with(Remove("cp2"), Some(Kill(Named("leave-etcd"))));
    is_refused(&mut simulation, Apply(First), "`kbundle remove cp2`");
    simulation.run(Remove("cp2")).success();
    simulation.listed.push("cp2");
    simulation.run(Apply(First)).success();
}

#[test]
fn swapped_addresses_are_called_that() {
    let mut simulation = backed_up(&["cp1", "cp2", "w1"]);
    simulation.swapped = Some(["cp2", "w1"]);
    for command in [Apply(First), Restore, Remove("w1"), Reset] {
        is_refused(&mut simulation, command, "check the addresses");
    }
}

#[test]
fn a_restored_control_plane_has_its_pod_network_before_a_worker_waits_for_its_probe() {
    let mut simulation = backed_up(&["cp1", "w1"]);
    let steps = simulation.plan(Apply(Minor)).steps;
    let drain = steps
        .iter()
        .rposition(|step| step.name == "drain" || step.name == "switch")
        .unwrap();
    simulation.run_with(Apply(Minor), Some(Kill(Step(drain))));
    assert!(
        simulation
            .world
            .host("w1")
            .receipt
            .unfinished
            .contains(&Unfinished::Return)
    );
    simulation.run(Restore).success();
}

#[test]
fn a_control_plane_that_was_lost_in_an_upgrade_joins_with_the_new_bundle() {
    let mut simulation = backed_up(&["cp1", "cp2", "cp3"]);
    simulation.run_with(Apply(Patch), Some(Kill(Named("switch"))));
    simulation.world.wipe("cp3");
    is_refused(&mut simulation, Apply(Patch), "`kbundle remove cp3`");
    simulation.run(Remove("cp3")).success();
    simulation.listed.push("cp3");
    simulation.run(Apply(Patch)).success();
}

#[test]
fn going_back_forgets_no_routes_that_a_removal_has_changed() {
    let start = backed_up(&["cp1", "cp2", "cp3", "w1"]);
    let cut_in_the_switch = |changes| {
        let mut cut = start.clone();
        cut.run_with(Apply(Patch), Some(Kill(Change(changes))));
        cut.world
            .host("cp1")
            .receipt
            .unfinished
            .contains(&Unfinished::Programs)
            .then_some(cut)
    };
    let mut simulation = (0..90).find_map(cut_in_the_switch).unwrap();
    simulation.run(Remove("cp3")).success();
    simulation.run(Apply(Minor)).success();
}

#[test]
fn nodes_that_are_off_or_left_out_learn_of_a_new_node() {
    let mut simulation = Simulation::of(&FIVE);
    simulation.listed.pop();
    simulation.run(Apply(First)).success();
    simulation.world.host("w1").power_off();
    simulation.listed.push("w2");
    simulation.limit.push("w2");
    simulation.run(Apply(First)).success();
    simulation.limit.clear();
    simulation.world.host("w1").power_on();
    simulation.run(Status).success();
    assert!(simulation.plan(Apply(First)).success().steps.is_empty());
}

fn idle_controller_managers(simulation: &Simulation) -> usize {
    let pods = simulation
        .world
        .hosts
        .iter()
        .filter_map(|host| host.pod("kube-controller-manager"));
    pods.filter(|pod| pod.flag("controllers").is_some()).count()
}

#[test]
fn a_setting_that_only_a_leader_shows_stays_on_no_control_plane() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3"]);
    simulation.settings = IDLE_CONTROLLERS.into();
    let outcome = simulation.run(Apply(First));
    assert!(outcome.to_string().contains("has made no pod"), "{outcome}");
    assert_eq!(idle_controller_managers(&simulation), 0);
}

#[test]
fn a_bad_setting_that_came_with_an_upgrade_goes_with_the_next_run() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3"]);
    simulation.settings = IDLE_CONTROLLERS.into();
    assert!(!simulation.run(Apply(Patch)).succeeded());
    assert_eq!(idle_controller_managers(&simulation), 1);
    assert_eq!(
        simulation.world.defects(&[], None),
        [""; 0],
        "{}",
        simulation.log.join("\n")
    );
    simulation.settings.clear();
    simulation.run(Apply(Patch)).success();
    assert_eq!(idle_controller_managers(&simulation), 0);
}

#[test]
fn an_apply_with_nothing_to_join_also_ends_a_restore() {
    let mut simulation = backed_up(&["cp1", "w1"]);
    simulation.run_with(Restore, Some(Kill(Named("reconnect"))));
    simulation.run(Apply(First)).success();
    simulation.world.write_data("after");
    simulation.run(Restore).success();
    assert!(!simulation.world.has_datum("after"));
}

#[test]
fn an_lvscare_that_crashes_reaches_one_worker_and_is_taken_back() {
    let mut simulation = Simulation::of(&["cp1", "w1", "w2"]);
    simulation.has_addon = true;
    simulation
        .world
        .hosts
        .iter_mut()
        .for_each(|host| host.has_ipvs = true);
    simulation.run(Apply(First)).success();
    simulation.world.crashing_image = Some("registry.k8s.io/lvscare:v1.33.4");
    let outcome = simulation.run(Apply(Patch));
    assert!(
        outcome
            .to_string()
            .contains("went back to its former lvscare"),
        "{outcome}"
    );
    assert_eq!(outcome.started.iter().filter(|it| **it == "vip").count(), 1);
    let manifest = simulation
        .world
        .host("w1")
        .text("/etc/kubernetes/manifests/kbundle-lvscare.yaml");
    assert!(manifest.unwrap().contains("v1.33.1"));
}

#[test]
fn a_restore_keeps_signers_that_are_newer_than_the_backup() {
    let mut simulation = backed_up(&["cp1"]);
    let signers = tempfile::NamedTempFile::new().unwrap();
    simulation.settings = format!("signers = {:?}", signers.path());
    simulation.run(Apply(First)).success();
    simulation.settings.clear();
    simulation.run(Restore).success();
    is_refused(&mut simulation, Apply(Patch), "signers");
}

#[test]
fn apply_does_not_pass_over_a_stray_etcd_member() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3"]);
    simulation.world.wipe("cp3");
    simulation.world.delete("nodes", "", "cp3");
    simulation.listed.pop();
    let outcome = simulation.run(Apply(First));
    assert!(
        outcome.to_string().contains("is on no control plane"),
        "{outcome}"
    );
}

#[test]
fn a_run_that_holds_an_add_on_back_still_reports_its_loss() {
    let mut simulation = Simulation::of(&["cp1", "w1"]);
    simulation.has_addon = true;
    simulation.run(Apply(First)).success();
    simulation.world.delete("deployments", "default", "web");
    simulation.limit.push("w1");
    let outcome = simulation.run(Apply(First));
    assert!(
        outcome.to_string().contains("has lost its Deployment"),
        "{outcome}"
    );
}

#[test]
fn a_control_plane_that_missed_new_signers_does_not_bring_the_old_ones_back() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3"]);
    let signers = tempfile::NamedTempFile::new().unwrap();
    simulation.settings = format!("signers = {:?}", signers.path());
    for (key, limit) in [("revoked", vec![]), ("new", vec!["cp2"])] {
        std::fs::write(&signers, key).unwrap();
        simulation.limit = limit;
        simulation.run(Apply(First)).success();
    }
    simulation.limit.clear();
    simulation.settings.clear();
    simulation.run(Backup).success();
    simulation.run(Restore).success();
    assert_eq!(
        simulation.world.host("cp1").receipt.signers,
        Some((2, "new".to_owned()))
    );
}

#[test]
fn expired_certificates_are_named_without_a_wait() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "w1"]);
    simulation.world.expire_certificates();
    let outcome = simulation.run(Apply(First));
    assert!(outcome.problems[0].remedy.contains("--renew"), "{outcome}");
    assert!(outcome.took.as_secs() < 10, "{:?}", outcome.took);
}

#[test]
fn a_renewal_without_a_quorum_leads_to_a_restore() {
    let mut simulation = backed_up(&["cp1", "cp2", "w1"]);
    simulation.world.expire_certificates();
    simulation.world.wipe("cp2");
    recover(&mut simulation);
    assert!(simulation.world.has_datum("before"));
}

#[test]
fn no_reboot_costs_the_quorum() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3", "w1"]);
    simulation.world.host("cp3").power_off();
    assert!(simulation.run(Reboot).was_refused);
    simulation.limit = vec!["cp1"];
    let outcome = simulation.run(Reboot).to_string();
    assert!(outcome.contains("etcd would lose its quorum"), "{outcome}");
    assert_eq!(simulation.world.host("cp1").boots, 0);
}

#[test]
fn a_full_etcd_does_not_keep_expired_certificates_from_being_renewed() {
    let mut simulation = Simulation::installed(&["cp1", "w1"]);
    simulation.world.fill_etcd();
    simulation.world.expire_certificates();
    let renewal = simulation.run(Renew);
    assert!(renewal.problems[0].remedy.contains("--repair"), "{renewal}");
    simulation.run(Repair(First)).success();
}

#[test]
fn a_host_can_move_while_a_restore_or_an_upgrade_is_unfinished() {
    for (hosts, command, fault) in [
        (&FIVE[..4], Restore, Failure(Named("pod-network"))),
        (
            &["cp1", "cp2", "w1"],
            Apply(Patch),
            Kill(Named("upgrade-control-plane")),
        ),
    ] {
        let mut simulation = backed_up(hosts);
        simulation.run_with(command, Some(fault));
        simulation.world.renumber("cp2");
        recover(&mut simulation);
    }
}

#[test]
fn a_restore_that_missed_a_worker_resumes_and_keeps_what_was_written() {
    let mut simulation = backed_up(&["cp1", "w1", "w2"]);
    simulation.world.host("w2").power_off();
    let outcome = simulation.run(Restore);
    assert!(outcome.to_string().contains("run this again"), "{outcome}");
    simulation.world.write_data("after");
    simulation.world.power_on();
    simulation.run(Restore).success();
    assert!(simulation.world.has_datum("after"));
}

#[test]
fn a_restore_needs_no_key_of_the_sites_ca() {
    let mut simulation = backed_up(&["cp1"]);
    simulation.world.wipe("cp1");
    simulation.settings =
        "cluster.ca = { cert = '/offline/ca.crt', key = '/offline/ca.key' }".into();
    simulation.run(Restore).success();
}

#[test]
fn a_restore_takes_no_hosts_name_for_a_role() {
    let mut simulation = backed_up(&["cp1", "worker", "w1"]);
    simulation.limit = vec!["cp1", "w1"];
    simulation.run(Apply(Patch)).success();
    simulation.limit.clear();
    let bundle = simulation.world.host("w1").receipt.bundle;
    simulation.run(Restore).success();
    assert_eq!(simulation.world.host("w1").receipt.bundle, bundle);
}

#[test]
fn a_restore_brings_back_no_role_that_was_revoked() {
    let mut simulation = Simulation::installed(&["cp1", "cp2"]);
    simulation.run(Grant("admin")).success();
    // A survivor's own data has every revocation.
    simulation.world.wipe("cp2");
    simulation.run_with(RestoreFrom("cp1"), Some(Kill(Named("restore-etcd"))));
    simulation.run(RestoreFrom("cp1")).success();
    simulation.run(Backup).success();
    simulation.run(Revoke).success();
    simulation.run(Restore).success();
    is_refused(&mut simulation, Revoke, "check the name");
}

#[test]
fn a_survivors_old_backup_brings_back_no_role_that_was_revoked() {
    let mut simulation = Simulation::installed(&["cp1", "cp2"]);
    simulation.run(Backup).success();
    simulation.run(Grant("admin")).success();
    // This leaves a backup with the role on the host.
    simulation.world.wipe("cp2");
    simulation.run(RestoreFrom("cp1")).success();
    simulation.run(Revoke).success();
    simulation.run_with(Restore, Some(Kill(Named("restore-etcd"))));
    simulation.run(RestoreFrom("cp1")).success();
    is_refused(&mut simulation, Revoke, "check the name");
}

#[test]
fn a_role_that_is_revoked_in_an_unfinished_restore_stays_so_after_the_next() {
    let cuts = ["restore-etcd", "prepare-control-plane"];
    for cuts in [&cuts[1..], &cuts] {
        let mut simulation = Simulation::installed(&["cp1", "cp2"]);
        simulation.run(Grant("admin")).success();
        simulation.world.wipe("cp1");
        for step in cuts {
            simulation.run_with(RestoreFrom("cp2"), Some(Kill(Named(step))));
        }
        simulation.run(Revoke).success();
        simulation.world.wipe("cp1");
        simulation.run(RestoreFrom("cp2")).success();
        is_refused(&mut simulation, Revoke, "check the name");
    }
}

#[test]
fn a_restart_of_the_api_does_not_succeed_until_the_workers_notice_pods() {
    let setting = "cluster.api-server.args.v = '2'";
    for (command, settings) in [(Rotate, ""), (Apply(First), setting)] {
        let mut simulation = Simulation::installed(&["cp1", "w1", "w2"]);
        simulation.settings = settings.into();
        simulation.world.stalled_kubelet = Some("w2");
        let outcome = simulation.run(command);
        let is_named = outcome.to_string().contains("no new pod is noticed on w2");
        assert!(!outcome.succeeded() && is_named, "{outcome}");
    }
}

#[test]
fn a_control_plane_whose_address_changes_before_it_joins_etcd_is_prepared_again() {
    let cut_off = |change| {
        let mut simulation = Simulation::installed(&["cp1", "cp2"]);
        simulation.run(Backup).success();
        simulation.run_with(Restore, Some(Kill(Change(change))));
        simulation
    };
    let is_prepared = |it: &Simulation| {
        let membership = it.world.hosts[1].receipt.membership.as_ref();
        membership.is_some_and(|it| it.stage == kbundle_protocol::Stage::Prepared)
    };
    let mut simulation = (0..100).map(cut_off).find(is_prepared).unwrap();
    simulation.world.renumber("cp2");
    let started = simulation.run(Apply(First)).success().started;
    assert!(started.contains(&"prepare-control-plane"));
}

#[test]
fn a_reboots_plan_names_what_its_drain_deletes() {
    let mut simulation = Simulation::installed(&["cp1", "w1", "w2"]);
    let spec = json!({"nodeName": "w1", "containers": [{"image": "a"}]});
    let pod = json!({"spec": spec, "status": {"phase": "Running"}});
    simulation.world.put("pods", "default", "ownerless", pod);
    let steps = simulation.plan(Reboot).success().steps;
    assert!(steps.iter().any(|it| !it.deletes.is_empty()));
}

#[test]
fn an_adoption_keeps_kube_proxys_mode() {
    let mode = "cluster.kube-proxy = 'nftables'";
    let mut simulation = Simulation::of(&["cp1"]);
    simulation.settings = mode.into();
    simulation.run(Apply(First)).success();
    simulation.world.disown();
    simulation.settings.clear();
    simulation.run(Adopt(First)).success();
    simulation.settings = mode.into();
    simulation.run(Apply(First)).success();
}

#[test]
fn a_resets_plan_names_etcds_data_on_a_host_without_an_api_server() {
    let mut simulation = Simulation::installed(&["cp1"]);
    let manifest = kbundle_protocol::paths::manifest("kube-apiserver");
    simulation
        .world
        .host("cp1")
        .files
        .remove(manifest.as_os_str());
    let steps = simulation.plan(Reset).success().steps;
    assert!(steps[0].details.concat().contains("etcd's data"));
}
