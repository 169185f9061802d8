//! The peak memory of the operator's processes and of the agents, while something runs in a lab.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{Lab, site::Site};

/// In bytes.
#[derive(Clone, Copy, Default)]
pub struct Peaks {
    /// kbundle and its ssh processes together, with each shared page counted once.
    pub operator: u64,
    /// The largest agent's resident peak, as its kernel last reported it.
    pub agent: u64,
}

pub struct MemoryWatch {
    stop: mpsc::Sender<()>,
    sampler: JoinHandle<Peaks>,
}

impl Lab {
    /// Samples ten times a second, or less often if that would take over a tenth of a core.
    pub fn watch_memory(&self) -> MemoryWatch {
        let (site, (stop, stopped)) = (self.site.clone(), mpsc::channel());
        let sampler = thread::spawn(move || {
            let mut peaks = Peaks::default();
            loop {
                let started = Instant::now();
                let Peaks { operator, agent } = sample(&site);
                peaks.operator = peaks.operator.max(operator);
                peaks.agent = peaks.agent.max(agent);
                let pause = (started.elapsed() * 9).max(Duration::from_millis(100));
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return peaks;
                }
            }
        });
        MemoryWatch { stop, sampler }
    }
}

impl MemoryWatch {
    #[track_caller]
    pub fn finish(self) -> Peaks {
        drop(self.stop);
        let peaks = self.sampler.join().unwrap();
        assert!(
            peaks.operator > 0 && peaks.agent > 0,
            "no kbundle, or no agent, was seen"
        );
        peaks
    }
}

fn sample(site: &Site) -> Peaks {
    // The operator's cgroup also holds the parent of each host.
    let operator = site.operator_cgroup().processes().into_iter();
    let operator = operator.filter(|&pid| read(pid, "comm").trim() != "unshare");
    let is_agent = |&pid: &u32| {
        let name = read(pid, "comm");
        name.starts_with("kbundle-agent") || name.starts_with("agent-")
    };
    let agents = site.cgroup.processes().into_iter().filter(is_agent);
    Peaks {
        operator: operator.map(|pid| bytes(pid, "smaps_rollup", "Pss:")).sum(),
        agent: agents
            .map(|pid| bytes(pid, "status", "VmHWM:"))
            .max()
            .unwrap_or(0),
    }
}

/// Empty for a process that has ended.
fn read(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

fn bytes(pid: u32, file: &str, label: &str) -> u64 {
    let text = read(pid, file);
    let value = text.lines().find_map(|line| line.strip_prefix(label));
    value.map_or(0, |value| {
        value.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    })
}
