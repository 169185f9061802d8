//! What commands cost as a cluster grows.

use std::{fs, time::Instant};

use kbundle_sim::{Command, Release, Simulation, Size, Traffic};

fn memory(key: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix(key)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

/// The plans of an install and an upgrade, and `status`. The times and memory that it prints hold only if it runs alone.
fn costs(size: Size) -> [Traffic; 3] {
    let hosts = size.hosts;
    let meter = |what: &str, simulation: &mut Simulation, command| {
        let (before, began) = (memory("VmRSS:"), Instant::now());
        let (outcome, traffic) = simulation.metered(command);
        let own = began.elapsed() - traffic.answering;
        let steps = outcome.success().steps.len();
        assert!(command == Command::Status || steps > hosts);
        let grown = memory("VmHWM:").saturating_sub(before) / 1_000_000;
        let Traffic { calls, bytes, .. } = traffic;
        println!(
            "{size:?}, {what}: {calls} calls, {} kB, {own:.2?} (target 2 s), at most {grown} MB (target 1 GB)",
            bytes / 1000
        );
        traffic
    };
    let install = meter(
        "install",
        &mut Simulation::blank_fleet(size),
        Command::Apply(Release::First),
    );
    let fleet = &mut Simulation::fleet(size);
    [
        install,
        meter("upgrade", fleet, Command::Apply(Release::Minor)),
        meter("status", fleet, Command::Status),
    ]
}

const FEW: Size = Size {
    hosts: 20,
    pods_per_worker: 30,
    images: 5,
};

/// `many` is `few` with so many `times` the hosts, the pods or the images.
fn grows_in_line(few: Size, many: Size, times: f64) {
    for (small, large) in costs(few).into_iter().zip(costs(many)) {
        let growth = |part: fn(Traffic) -> usize| part(large) as f64 / part(small) as f64;
        let (calls, bytes) = (growth(|it| it.calls), growth(|it| it.bytes));
        assert!(
            calls < 1.2 * times && bytes < 1.2 * times,
            "{many:?} takes {calls} times the calls and {bytes} times the bytes"
        );
    }
}

#[test]
fn calls_and_bytes_grow_in_line_with_hosts_pods_and_images() {
    grows_in_line(FEW, Size { hosts: 80, ..FEW }, 4.0);
    // Where nodes are nearly full, each one's pods are read a second time, to find room for the others'.
    grows_in_line(
        FEW,
        Size {
            pods_per_worker: 90,
            ..FEW
        },
        3.0 * 2.0,
    );
    grows_in_line(Size { images: 40, ..FEW }, Size { images: 200, ..FEW }, 5.0);
}

mod sweep {
    use super::*;

    #[test]
    fn they_do_so_up_to_a_thousand_hosts() {
        grows_in_line(
            Size { hosts: 100, ..FEW },
            Size { hosts: 1000, ..FEW },
            10.0,
        );
    }
}
