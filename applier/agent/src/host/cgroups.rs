//! Keeps running containers through a restart of containerd on cgroup v1.
//!
//! There, a race between runc and systemd can leave a container in its pod's `devices` cgroup instead of its own.
//! runc then sees no process in it, and a containerd that starts takes it for leaked, which restarts the pod.

use std::fs;

use super::files;

pub fn gather_strays() {
    for process in files::entries("/proc".as_ref()) {
        let cgroups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        if let (Some(home), Some(pid)) = (home_of_stray(&cgroups), process.file_name()) {
            // It may have ended since, and at worst its pod restarts.
            fs::write(
                format!("/sys/fs/cgroup/devices{home}/cgroup.procs"),
                pid.as_encoded_bytes(),
            )
            .ok();
        }
    }
}

fn home_of_stray(cgroups: &str) -> Option<&str> {
    let of = |hierarchy| {
        cgroups
            .lines()
            .find_map(|line| Some(line.split_once(hierarchy)?.1))
    };
    let home = of(":name=systemd:")?;
    let (pod, scope) = home.rsplit_once('/')?;
    (scope.starts_with("cri-containerd-") && of(":devices:")? == pod).then_some(home)
}
