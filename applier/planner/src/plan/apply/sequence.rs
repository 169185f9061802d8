//! The order of each command's stages.

use super::{planner::Planner, task::Task};
use crate::{diff::NodeDiff, model::DesiredState, plan::graph::Plan};

pub fn apply<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Plan<Task<'a>> {
    let mut planner = converge(desired, diffs);
    planner.await_workers();
    planner.collect();
    planner.plan
}

/// The second half of `restore`. Nobody has seen this plan, so it deletes no bundle.
pub fn rejoin<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Plan<Task<'a>> {
    converge(desired, diffs).plan
}

fn converge<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Planner<'a> {
    let mut planner = Planner::new(desired, diffs);
    let (network, other_addons) = planner.addons_by_stage();
    planner.relieve_etcd();
    planner.deliver();
    planner.rehearse_addons();
    planner.prepare_hosts();
    planner.give_head_start();
    planner.changes_all = planner.restore_core_addons();
    planner.roll_out();
    planner.renew_certificates();
    planner.create_cluster();
    planner.set_safeguards();
    planner.join_control_planes();
    planner.join_workers();
    planner.revoke_credentials();
    planner.settle_nodes(false);
    planner.install_addons(network);
    planner.await_nodes(!other_addons.is_empty());
    planner.run_hooks_on_members();
    planner.await_dns();
    planner.start_maintenance();
    let uninstalls = planner.uninstall_addons();
    planner.install_addons(other_addons);
    let restarts = planner.restart_outdated();
    planner.probe_addons(!other_addons.is_empty() || uninstalls || restarts);
    planner.spread_dns();
    planner.warn();
    planner
}

/// The plan of `adopt`, which takes hosts over one at a time.
pub fn adopt<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Plan<Task<'a>> {
    let mut planner = Planner::new(desired, diffs);
    planner.deliver();
    planner.take_over();
    planner
        .lanes(|_| true)
        .into_iter()
        .for_each(|lane| planner.serve_images(lane));
    planner.settle_nodes(true);
    planner.await_nodes(false);
    planner.start_maintenance();
    planner.warn();
    planner.plan
}

pub fn stage<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Plan<Task<'a>> {
    let mut planner = Planner::new(desired, diffs);
    planner.deliver();
    planner.plan
}

/// The steps that get hosts ready to join, once they have the bundle.
pub fn prepare<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Plan<Task<'a>> {
    let mut planner = Planner::new(desired, diffs);
    planner.prepare_hosts();
    planner.warn_of_hosts();
    planner.plan
}

pub fn load<'a>(desired: &'a DesiredState<'a>, diffs: &'a [NodeDiff<'a>]) -> Plan<Task<'a>> {
    let mut planner = Planner::new(desired, diffs);
    planner.deliver();
    planner
        .lanes(|_| true)
        .into_iter()
        .for_each(|lane| planner.untag(lane));
    let recorded = planner.record_loaded();
    planner
        .lanes(|_| true)
        .into_iter()
        .for_each(|lane| planner.import(lane, recorded));
    planner.gate.extend(recorded);
    planner.restart_outdated();
    planner.plan
}
