//! Three control planes and two workers, by kbundle and by the usual installer.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{
    Figure::{Bytes, Seconds},
    Table, median_seconds,
    project::Project,
    steps::Steps,
    usual_installer::{SSH_OPTIONS, UsualInstaller},
};
use crate::{Host, Lab, Run, Upstream, prove_cluster, retry};

pub const NODES: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];
pub const CONTROL_PLANES: usize = 3;

/// What an installation took, from its start until all nodes and CoreDNS were ready.
struct Cost {
    seconds: f64,
    cpu_seconds: f64,
    bytes_sent: u64,
}

pub fn fast_link(table: &mut Table) {
    let (lab, hosts) = compare(table, None, &[], 0.5);
    let seconds = median_seconds(5, || {
        let again = lab.apply_command(&[]).run();
        again.success().says("Nothing to do").elapsed.as_secs_f64()
    });
    table.figure(
        "apply with nothing to do",
        Seconds(seconds),
        Some(Seconds(1.0)),
    );
    let logins = median_seconds(5, || log_in_to_all(&lab, &hosts));
    table.ratio(
        "  over ssh to all hosts at once",
        Seconds(seconds),
        Seconds(logins),
        Some(1.5),
    );
    // Components turn ready a while after they work.
    retry("status finds nothing wrong", 60, || {
        lab.run("status").result()
    });
    let seconds = median_seconds(5, || lab.run("status").success().elapsed.as_secs_f64());
    table.figure("status", Seconds(seconds), Some(Seconds(5.0)));
    at_rest(table, [&hosts[0], &hosts[CONTROL_PLANES]]);
}

/// The processor time of kbundle's services and their children.
fn at_rest(table: &mut Table, hosts: [&Host; 2]) {
    const SECONDS: f64 = 45.0;
    let used = |host: &Host| {
        let sum = r#"for unit in $(systemctl list-units --plain --no-legend --state running 'kbundle-*' | cut -d' ' -f1); do
            cat /proc/$(systemctl show --value -p MainPID $unit)/stat
        done | awk -v hz=$(getconf CLK_TCK) '{ ticks += $14 + $15 + $16 + $17 } END { if (NR) print ticks / hz }'"#;
        host.sh(sum).parse::<f64>().unwrap()
    };
    let before = hosts.map(used);
    thread::sleep(Duration::from_secs_f64(SECONDS));
    for (host, before) in hosts.into_iter().zip(before) {
        let measure = format!("the services at rest on {}, over one core", host.name);
        table.ratio(
            &measure,
            Seconds(used(host) - before),
            Seconds(SECONDS),
            Some(0.01),
        );
    }
}

fn log_in_to_all(lab: &Lab, hosts: &[Host]) -> f64 {
    let log_in = |host: &Host| {
        let mut ssh = lab.command("ssh");
        ssh.args(SSH_OPTIONS).arg(format!("root@{}", host.ip));
        ssh.arg("true").run().success();
    };
    let started = Instant::now();
    thread::scope(|scope| {
        for host in hosts {
            scope.spawn(move || log_in(host));
        }
    });
    started.elapsed().as_secs_f64()
}

pub fn slow_link(table: &mut Table) {
    compare(table, Some(100), &["--relay"], 0.25);
}

/// Gives the lab with kbundle's cluster.
fn compare(
    table: &mut Table,
    megabits: Option<u32>,
    flags: &[&str],
    target: f64,
) -> (Lab, [Host; 5]) {
    let boot = || {
        let lab = Lab::new();
        let hosts = lab.boot_all(NODES);
        megabits.inspect(|&megabits| lab.limit_link(megabits));
        (lab, hosts)
    };
    let baseline = {
        let upstream = Upstream::start();
        let project = Project::built(&upstream);
        let (lab, hosts) = boot();
        let installer = UsualInstaller::pack(&lab, &project, &upstream, &hosts);
        let ((), cost) = meter(&lab, &hosts[0], || installer.install(CONTROL_PLANES));
        cost
    };
    println!("The baseline took {:.1} s", baseline.seconds);

    let (lab, hosts) = boot();
    let mut inventory = lab.inventory();
    let (control_planes, workers) = hosts.split_at(CONTROL_PLANES);
    for host in control_planes {
        inventory.control_plane(host);
    }
    for host in workers {
        inventory.worker(host);
    }
    inventory.write();
    let mut apply = lab.apply_command(flags);
    let (applied, kbundle) = meter(&lab, &hosts[0], || {
        apply.arg("--json").run().success().clone()
    });
    let steps = Steps::of(&applied);
    print!("\n{steps}");

    let whole = Seconds(baseline.seconds);
    table.ratio(
        "to all nodes and CoreDNS ready",
        Seconds(kbundle.seconds),
        whole,
        Some(target),
    );
    table.ratio(
        "processor time",
        Seconds(kbundle.cpu_seconds),
        Seconds(baseline.cpu_seconds),
        None,
    );
    table.ratio(
        "sent by the operator",
        Bytes(kbundle.bytes_sent),
        Bytes(baseline.bytes_sent),
        None,
    );
    let outside_steps = applied.elapsed.as_secs_f64() - steps.span();
    table.figure(
        "critical path",
        Seconds(outside_steps + steps.critical_seconds()),
        None,
    );
    (lab, hosts)
}

fn meter<T>(lab: &Lab, first: &Host, install: impl FnOnce() -> T) -> (T, Cost) {
    // Or the hosts' syncs would pay for what was written before.
    lab.command("sync").run().success();
    let (cpu_seconds, bytes_sent, started) = (lab.cpu_seconds(), lab.bytes_sent(), Instant::now());
    let result = install();
    first.kubectl(&format!(
        "wait --timeout 5m --for condition=Ready nodes {}",
        NODES.join(" ")
    ));
    first.kubectl("rollout status --timeout 5m --namespace kube-system deployment/coredns");
    let cost = Cost {
        seconds: started.elapsed().as_secs_f64(),
        cpu_seconds: lab.cpu_seconds() - cpu_seconds,
        bytes_sent: lab.bytes_sent() - bytes_sent,
    };
    prove_cluster(first, &NODES);
    (result, cost)
}
