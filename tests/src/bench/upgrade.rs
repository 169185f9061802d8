//! An upgrade of three control planes and two workers, by kbundle and by kubeadm's documented procedure.

use std::time::Instant;

use super::{
    Figure::{Bytes, Seconds},
    Table,
    install::{CONTROL_PLANES, NODES},
    project::Project,
    steps::Steps,
    usual_installer::UsualInstaller,
};
use crate::{Host, Lab, Run, Traffic, Upstream, bundle_of, prove_cluster};

const OLD: &str = "1.33.4";

pub fn minor(table: &mut Table) {
    let lab = Lab::new();
    let hosts = lab.boot_all(NODES);
    lab.list(&hosts, CONTROL_PLANES);
    lab.run_with("apply", &bundle_of(OLD)).success();
    let traffic = Traffic::start(&hosts[0], &hosts[CONTROL_PLANES]);
    let mut apply = lab.apply_command(&["--yes", "--json"]);
    let (applied, seconds) = time(&hosts[0], || apply.run().success().clone());
    traffic.assert_nothing_was_lost();
    print!("\n{}", Steps::of(&applied));
    let used = hosts[0].sh(
        "du -scxB1 /var/lib/containerd /var/lib/kbundle /opt | tee /dev/stderr | tail -1 | cut -f1",
    );
    drop((hosts, lab));
    println!("kbundle took {seconds:.1} s, and left {used} bytes on a control plane");

    table.ratio(
        "1.33.4 to 1.34.3",
        Seconds(seconds),
        Seconds(by_hand()),
        Some(0.5),
    );
    let target = Some(Bytes(2_400_000_000));
    table.figure(
        "a control plane's disk, with both",
        Bytes(used.parse().unwrap()),
        target,
    );
}

fn by_hand() -> f64 {
    let lab = Lab::new();
    let hosts = lab.boot_all(NODES);
    let old = Upstream::start_with(OLD, 1);
    UsualInstaller::pack(&lab, &Project::locked(&old), &old, &hosts).install(CONTROL_PLANES);
    await_health(&hosts[0]);
    let new = Upstream::start();
    let project = Project::built(&new);
    let installer = UsualInstaller::pack(&lab, &project, &new, &hosts);
    time(&hosts[0], || installer.upgrade(&new.kubernetes)).1
}

fn await_health(first: &Host) {
    first.kubectl("wait --timeout 5m --for condition=Ready nodes --all");
    for workload in ["deployment/coredns", "daemonset/kube-proxy"] {
        first.kubectl(&format!(
            "rollout status --timeout 5m --namespace kube-system {workload}"
        ));
    }
}

fn time<T>(first: &Host, upgrade: impl FnOnce() -> T) -> (T, f64) {
    let started = Instant::now();
    let result = upgrade();
    await_health(first);
    let seconds = started.elapsed().as_secs_f64();
    let versions = first.kubectl("get nodes -o 'jsonpath={..kubeletVersion}'");
    assert!(!versions.contains(OLD), "{versions}");
    prove_cluster(first, &NODES);
    (result, seconds)
}
