//! Hosts with sshd and no systemd. They are enough for `stage`, and hundreds fit in a lab.

use std::{fs, thread};

use crate::{Host, Lab};

const STORE: &str = "var/lib/kbundle";

impl Lab {
    /// Boots `h1` and up, and lists them in `hosts.toml` with the first ones as control planes.
    pub fn boot_bare(&self, count: usize, control_planes: usize) -> Vec<Host> {
        let hosts: Vec<_> = (1..=count)
            .map(|number| self.install(&format!("h{number}")))
            .collect();
        for batch in hosts.chunks(20) {
            thread::scope(|scope| {
                for host in batch {
                    fs::write(host.directory().join("bare"), "").unwrap();
                    scope.spawn(|| host.power_on());
                }
            });
        }
        self.list(&hosts, control_planes);
        hosts
    }

    /// Writes `hosts.toml` with these hosts, the first ones as control planes.
    pub fn list(&self, hosts: &[Host], control_planes: usize) {
        let mut inventory = self.inventory();
        for (place, host) in hosts.iter().enumerate() {
            match place < control_planes {
                true => inventory.control_plane(host),
                false => inventory.worker(host),
            };
        }
        inventory.write();
    }
}

impl Host {
    /// Replaces all that was staged here by links to the blobs that `other` holds.
    pub fn share_blobs_of(&self, other: &Host) {
        let [own, others] = [self, other].map(|host| host.directory().join(STORE));
        if own.exists() {
            fs::remove_dir_all(&own).unwrap();
        }
        let [own, others] = [own, others].map(|store| store.join("store-v1/blobs"));
        fs::create_dir_all(&own).unwrap();
        for blob in fs::read_dir(others).unwrap().map(Result::unwrap) {
            fs::hard_link(blob.path(), own.join(blob.file_name())).unwrap();
        }
    }
}
