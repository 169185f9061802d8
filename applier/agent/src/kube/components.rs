//! Restarts the control plane's containers. Their manifests stay in place, so a cut-off run leaves none down.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use kbundle_protocol::API_COMPONENTS;
use rustix::process::{Pid, Signal, kill_process};

use crate::host::{process::Process, systemd};

const PAUSE: Duration = Duration::from_millis(200);

/// The API server waits up to a minute for its clients' watches, which only move elsewhere once it is gone.
const GRACE: Duration = Duration::from_secs(10);
/// The kubelet waits ever longer, up to five minutes, before it starts a container that has ended before. A new kubelet does not.
const BACK_OFF: Duration = Duration::from_secs(12);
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

/// Asks these components to end, and kills those that take too long.
fn end(names: &[&str]) {
    let all = || Vec::from_iter(names.iter().flat_map(|name| processes(name)));
    let (start, mut left, mut signal) = (Instant::now(), all(), Some(Signal::TERM));
    while !left.is_empty() && start.elapsed() < PATIENCE {
        for (&pid, signal) in left.iter().zip(signal.iter().cycle()) {
            // It fails only for a process that has just ended.
            kill_process(pid, *signal).ok();
        }
        thread::sleep(PAUSE);
        let running = all();
        left.retain(|pid| running.contains(pid));
        signal = (start.elapsed() > GRACE).then_some(Signal::KILL);
    }
}

pub fn restart(names: &[impl AsRef<str>]) -> Result<()> {
    let mut awaited = Vec::from_iter(names.iter().map(AsRef::as_ref));
    let (start, old) = (
        Instant::now(),
        Vec::from_iter(awaited.iter().flat_map(|name| processes(name))),
    );
    end(&awaited);
    let mut ended = Some(Instant::now());
    loop {
        awaited.retain(|name| processes(name).iter().all(|pid| old.contains(pid)));
        if awaited.is_empty() {
            return Ok(());
        }
        if ended.take_if(|it| it.elapsed() > BACK_OFF).is_some() {
            systemd::restart("kubelet.service")?;
        }
        ensure!(
            start.elapsed() < PATIENCE,
            "the kubelet has not started {} again",
            awaited.join(", ")
        );
        thread::sleep(PAUSE);
    }
}

/// etcd goes last, so that it has all that the others wrote.
pub fn stop() -> Result<()> {
    systemd::stop("kubelet.service")?;
    end(&API_COMPONENTS);
    end(&["etcd"]);
    ensure!(processes("etcd").is_empty(), "etcd does not end");
    Ok(())
}
