//! Restarts the control plane's containers. Their manifests stay in place, so a cut-off run leaves none down.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::host::process::Process;

/// The API server waits up to a minute for its clients' watches, which only move elsewhere once it is gone.
const GRACE: Duration = Duration::from_secs(10);
/// The kubelet backs off before it starts a container that has ended before.
const PATIENCE: Duration = Duration::from_secs(150);

/// The processes of a control plane's component.
/// A workload may run a program of the same name, but not on the host's network with kubeadm's files.
pub fn processes(name: &str) -> Vec<Pid> {
    let network = |process: Process| fs::read_link(process.path("ns/net")).ok();
    let own_network = network(Process::own());
    let is_it = |process: &Process| {
        let words = process.words("cmdline");
        words
            .first()
            .is_some_and(|program| Path::new(program).ends_with(name))
            && words.iter().any(|word| word.contains("=/etc/kubernetes/"))
            && network(*process) == own_network
    };
    Process::all().filter(is_it).map(|it| it.0).collect()
}

pub fn restart(names: &[String]) -> Result<()> {
    let old: Vec<_> = names.iter().flat_map(|name| processes(name)).collect();
    // It fails only for a process that has just ended.
    let signal = |pid: Pid, signal| kill_process(pid, signal).ok();
    for &pid in &old {
        signal(pid, Signal::TERM);
    }
    let start = Instant::now();
    loop {
        thread::sleep(Duration::from_millis(200));
        let mut awaited = Vec::new();
        for name in names {
            let (stale, fresh): (Vec<_>, Vec<_>) = processes(name)
                .into_iter()
                .partition(|pid| old.contains(pid));
            for &pid in stale.iter().filter(|_| start.elapsed() > GRACE) {
                signal(pid, Signal::KILL);
            }
            awaited.extend(fresh.is_empty().then_some(name.as_str()));
        }
        if awaited.is_empty() {
            return Ok(());
        }
        ensure!(
            start.elapsed() < PATIENCE,
            "the kubelet has not started {} again",
            awaited.join(", ")
        );
    }
}
