//! What commands cost as a cluster grows.

use std::{fs, time::Instant};

use kbundle_sim::{Command, Release, Simulation, Traffic};

fn memory(key: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix(key)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

/// The plans of an install and an upgrade, and `status`. The times and memory that it prints hold only if it runs alone.
fn costs(hosts: usize) -> [Traffic; 3] {
    let meter = |what: &str, simulation: &mut Simulation, command| {
        let (before, began) = (memory("VmRSS:"), Instant::now());
        let (outcome, traffic) = simulation.metered(command);
        let own = began.elapsed() - traffic.answering;
        let steps = outcome.success().steps.len();
        assert!(command == Command::Status || steps > hosts);
        let grown = memory("VmHWM:").saturating_sub(before) / 1_000_000;
        let Traffic { calls, bytes, .. } = traffic;
        println!(
            "{hosts} hosts, {what}: {calls} calls, {} kB, {own:.2?}, at most {grown} MB",
            bytes / 1000
        );
        traffic
    };
    let install = meter(
        "install",
        &mut Simulation::blank_fleet(hosts),
        Command::Apply(Release::First),
    );
    let fleet = &mut Simulation::fleet(hosts);
    [
        install,
        meter("upgrade", fleet, Command::Apply(Release::Minor)),
        meter("status", fleet, Command::Status),
    ]
}

fn grows_in_line(few: usize, many: usize) {
    for (small, large) in costs(few).into_iter().zip(costs(many)) {
        let growth =
            |part: fn(Traffic) -> usize| (part(large) * few) as f64 / (part(small) * many) as f64;
        let (calls, bytes) = (growth(|it| it.calls), growth(|it| it.bytes));
        assert!(
            calls < 1.2 && bytes < 1.2,
            "for each host, {calls} times the calls and {bytes} times the bytes"
        );
    }
}

#[test]
fn calls_grow_in_line_with_hosts() {
    grows_in_line(20, 80);
}

mod sweep {
    #[test]
    fn calls_grow_in_line_up_to_a_thousand_hosts() {
        super::grows_in_line(100, 1000);
    }
}
