//! The lab's cgroups, always below the caller's own. They hold every process that the lab starts, which is
//! how it finds them again after a crash.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process,
};

use crate::{confine, retry};

/// On cgroup v2, the leaf that this process moves to.
const RUNNER: &str = "kbundle-lab-runner";

/// One group: a directory in each hierarchy.
#[derive(Clone)]
pub struct Cgroup(pub Vec<PathBuf>);

impl Cgroup {
    /// The group that this process was started in.
    pub fn own() -> Self {
        let read = |path| fs::read_to_string(path).unwrap();
        Self(own_directories(
            &read("/proc/self/cgroup"),
            &read("/proc/self/mountinfo"),
        ))
    }

    pub fn child(&self, name: &str) -> Self {
        Self(
            self.0
                .iter()
                .map(|directory| directory.join(name))
                .collect(),
        )
    }

    pub fn create(&self) {
        for directory in &self.0 {
            let parent = directory.parent().unwrap();
            if is_v2() {
                delegate(parent);
            }
            fs::create_dir(directory)
                .unwrap_or_else(|error| panic!("can't make {directory:?}: {error}"));
            // A v1 cpuset starts empty, and takes no process until it is filled.
            for setting in ["cpuset.cpus", "cpuset.mems"] {
                if !is_v2() && parent.join(setting).exists() {
                    fs::write(
                        directory.join(setting),
                        fs::read(parent.join(setting)).unwrap(),
                    )
                    .unwrap();
                }
            }
        }
    }

    /// Where a visitor can go in a group that systemd runs: v2 allows processes in leaves only.
    pub fn beside_init(&self) -> Self {
        let leaf = |directory: &PathBuf| {
            let scope = directory.join("init.scope");
            if scope.exists() {
                scope
            } else {
                directory.clone()
            }
        };
        Self(self.0.iter().map(leaf).collect())
    }

    /// The processes in the group and below it.
    pub fn processes(&self) -> Vec<u32> {
        let groups = deepest_first(&self.0[0]);
        groups.iter().flat_map(|group| members(group)).collect()
    }

    /// The processor time of the group and those below it, ended processes included.
    pub fn cpu_seconds(&self) -> f64 {
        let find = |file: &str, label: &str| {
            self.0.iter().find_map(|directory| {
                let text = fs::read_to_string(directory.join(file)).ok()?;
                text.lines()
                    .find_map(|line| line.strip_prefix(label)?.parse::<f64>().ok())
            })
        };
        let on_v1 = find("cpuacct.usage", "").map(|nanoseconds| nanoseconds / 1e9);
        on_v1
            .or_else(|| Some(find("cpu.stat", "usage_usec ")? / 1e6))
            .expect("no cgroup accounts for processor time")
    }

    /// Kills every process in the group and below it, and removes it.
    pub fn destroy(&self) {
        retry("the lab's cgroups are gone", 60, || {
            let groups: Vec<_> = self
                .0
                .iter()
                .flat_map(|directory| deepest_first(directory))
                .collect();
            for group in &groups {
                members(group).into_iter().for_each(confine::kill);
                // runc freezes a starting container, and on v1 a frozen process can't die.
                let freezer = group.join("freezer.state");
                if freezer.exists() {
                    let _ = fs::write(freezer, "THAWED");
                }
            }
            groups
                .iter()
                .try_for_each(|group| match fs::remove_dir(group) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => {
                        Err(format!("{group:?}: {error}"))
                    }
                    _ => Ok(()),
                })
        });
    }
}

fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// Hands a v2 group's controllers to its children. The kernel allows that only once it holds no process.
fn delegate(group: &Path) {
    let is_machine_root = !group.join("cgroup.type").exists();
    if !is_machine_root {
        for pid in members(group).into_iter().filter(|&pid| is_ours(pid)) {
            fs::create_dir_all(group.join(RUNNER)).unwrap();
            // It may have ended since.
            let _ = fs::write(group.join(RUNNER).join("cgroup.procs"), pid.to_string());
        }
    }
    let available = fs::read_to_string(group.join("cgroup.controllers")).unwrap();
    let all: String = available
        .split_whitespace()
        .map(|name| format!("+{name} "))
        .collect();
    fs::write(group.join("cgroup.subtree_control"), all).unwrap_or_else(|error| {
        panic!("can't delegate {group:?} ({error}): the lab needs a cgroup to itself, which tests/as-root gives")
    });
}

/// Whether `pid` is this process or descends from it.
fn is_ours(pid: u32) -> bool {
    let parent = || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()
    };
    pid == process::id() || parent().is_some_and(is_ours)
}

fn members(group: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    // A process of another PID namespace is listed as 0.
    listed
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|&pid| pid != 0)
        .collect()
}

fn deepest_first(group: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(group) else {
        return Vec::new();
    };
    let children = entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children
        .flat_map(|child| deepest_first(&child.path()))
        .chain([group.to_owned()])
        .collect()
}

/// Joins each line of `/proc/self/cgroup` to its hierarchy's mount point.
fn own_directories(memberships: &str, mountinfo: &str) -> Vec<PathBuf> {
    let directory = |membership: &str| {
        let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
        let path = path.strip_suffix(RUNNER).unwrap_or(path);
        mountinfo.lines().find_map(|mount| {
            let (place, source) = mount.split_once(" - ")?;
            let [_, _, _, root, mount_point, ..] = place.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let is_hierarchy = match source.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup2", ..] => controllers.is_empty(),
                ["cgroup", _, options] => controllers
                    .split(',')
                    .all(|name| options.split(',').any(|option| option == name)),
                _ => false,
            };
            let below = Path::new(path).strip_prefix(root).ok()?;
            is_hierarchy.then(|| Path::new(mount_point).join(below))
        })
    };
    memberships.lines().filter_map(directory).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_joined_named_and_partly_mounted_v1_hierarchies() {
        let mountinfo = "\
30 25 0:26 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
31 25 0:27 / /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 /box /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd";
        assert_eq!(
            own_directories(
                "2:cpu,cpuacct:/a\n1:name=systemd:/box/b\n0::/c\n",
                mountinfo
            ),
            ["/sys/fs/cgroup/cpu,cpuacct/a", "/sys/fs/cgroup/systemd/b"].map(Path::new),
        );
    }

    #[test]
    fn a_second_lab_on_v2_starts_from_the_same_group() {
        let mountinfo = "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate";
        for membership in ["0::/run.scope", "0::/run.scope/kbundle-lab-runner"] {
            assert_eq!(
                own_directories(membership, mountinfo),
                [Path::new("/sys/fs/cgroup/run.scope")]
            );
        }
    }
}
