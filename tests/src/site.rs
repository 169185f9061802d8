//! The machine's one lab site: its lock, and a record of what a lab made, written before it is made.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Run, cache, cgroup::Cgroup, network};

const LOCK: &str = "/run/kbundle-lab.lock";
/// The lab's directory on the first line, and its cgroups on the others.
const RECORD: &str = "/run/kbundle-lab.record";

#[derive(Clone)]
pub struct Site {
    pub directory: PathBuf,
    pub cgroup: Cgroup,
}

/// Waits until no other lab runs. The lock ends with the file, however its process ends.
pub fn lock() -> File {
    let file = File::create(LOCK).unwrap();
    if file.try_lock().is_err() {
        eprintln!("Waiting for another lab to end");
        file.lock().unwrap();
    }
    file
}

impl Site {
    /// Removes whatever an earlier lab left, and starts afresh. The caller holds the lock.
    pub fn create() -> Self {
        if let Some(earlier) = Self::recorded() {
            earlier.remove();
        }
        let site = Self {
            directory: cache::root().join("lab"),
            cgroup: Cgroup::own().child("kbundle-lab"),
        };
        let paths = [&site.directory].into_iter().chain(&site.cgroup.0);
        fs::write(
            RECORD,
            paths
                .map(|path| format!("{}\n", path.display()))
                .collect::<String>(),
        )
        .unwrap();
        // After the machine's own reboot, this is all that is left, and no record tells of it.
        remove_directory(&site.directory);
        fs::create_dir_all(&site.directory).unwrap();
        site.mount_disk();
        site.cgroup.create();
        site.operator_cgroup().create();
        network::create_bridge();
        site
    }

    pub fn recorded() -> Option<Self> {
        let record = fs::read_to_string(RECORD).ok()?;
        let mut paths = record.lines().map(PathBuf::from);
        Some(Self {
            directory: paths.next()?,
            cgroup: Cgroup(paths.collect()),
        })
    }

    pub fn operator_directory(&self) -> PathBuf {
        self.directory.join("operator")
    }

    /// The hosts' own disk, so that their kubelets do not go by the machine's free space. It takes room only as it is written.
    fn mount_disk(&self) {
        let script =
            "mke2fs -q -t ext4 -m 0 -O ^has_journal -E nodiscard,lazy_itable_init hosts.disk 250G
                      mkdir hosts; mount -o loop,noinit_itable,nobarrier hosts.disk hosts";
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(&self.directory)
            .run()
            .success();
    }

    fn unmount_disk(&self) {
        let hosts = self.directory.join("hosts");
        if hosts.join("lost+found").exists() {
            // Emptied first, or all that the hosts wrote would be flushed.
            for entry in fs::read_dir(&hosts)
                .unwrap()
                .flatten()
                .filter(|it| it.file_name() != "lost+found")
            {
                remove_directory(&entry.path());
            }
            Command::new("umount")
                .arg("--lazy")
                .arg(hosts)
                .run()
                .success();
        }
    }

    pub fn operator_cgroup(&self) -> Cgroup {
        self.cgroup.child("operator")
    }

    /// Hosts mount things only in namespaces of their own, so their mounts end with their processes.
    pub fn remove(&self) {
        self.cgroup.destroy();
        network::remove_all();
        self.unmount_disk();
        remove_directory(&self.directory);
        fs::remove_file(RECORD).unwrap();
    }
}

fn remove_directory(directory: &Path) {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            panic!("can't remove {directory:?}: {error}")
        }
        _ => {}
    }
}
