//! Keeps running containers through a restart of containerd on cgroup v1.
//!
//! There, a race between runc and systemd can leave a container in its pod's `devices` cgroup instead of its own.
//! runc then sees no process in it, and a containerd that starts takes it for leaked, which restarts the pod.

use std::fs;

use procfs_core::ProcessCGroup;

use super::process::Process;

pub fn gather_strays() {
    for process in Process::all() {
        if let Some(home) = home_of_stray(&process.cgroups()) {
            // It may have ended since, and at worst its pod restarts.
            fs::write(
                format!("/sys/fs/cgroup/devices{home}/cgroup.procs"),
                process.0.as_raw_nonzero().to_string(),
            )
            .ok();
        }
    }
}

fn home_of_stray(cgroups: &[ProcessCGroup]) -> Option<&str> {
    let of = |hierarchy| {
        Some(
            &*cgroups
                .iter()
                .find(|it| it.controllers == [hierarchy])?
                .pathname,
        )
    };
    let home = of("name=systemd")?;
    let (pod, scope) = home.rsplit_once('/')?;
    (scope.starts_with("cri-containerd-") && of("devices")? == pod).then_some(home)
}
