//! Writes `hosts.toml` for a lab's hosts.

use std::{fs, path::PathBuf};

use toml::{Table, Value};

use crate::Host;

const START: &str = r#"
schema = 1

[cluster]
name = "lab"
corefile = "Corefile"

[ssh]
user = "root"
key = "id_ed25519"
known-hosts = "known_hosts"
"#;

/// Settings are given as TOML text, and merged table by table into what is there.
#[derive(Clone)]
pub struct Inventory {
    path: PathBuf,
    settings: Table,
    hosts: Vec<(String, Table)>,
}

impl Inventory {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self {
            path,
            settings: parse(START),
            hosts: Vec::new(),
        }
    }

    pub fn control_plane(&mut self, host: &Host) -> &mut Self {
        self.add(host, "control-plane")
    }

    pub fn worker(&mut self, host: &Host) -> &mut Self {
        self.add(host, "worker")
    }

    /// Merges at the top level, as in `cluster.vip = "10.0.0.9"` or a whole `[group.gpu]` table.
    pub fn set(&mut self, toml: &str) -> &mut Self {
        merge(&mut self.settings, parse(toml));
        self
    }

    /// Merges into a host's entry, as in `ssh.user = "ops"`.
    pub fn set_host(&mut self, host: &Host, toml: &str) -> &mut Self {
        let found = self.hosts.iter_mut().find(|(name, _)| *name == host.name);
        merge(
            &mut found.expect("the host is not in the inventory").1,
            parse(toml),
        );
        self
    }

    /// Leaves the node's name to kbundle.
    pub fn unname(&mut self, host: &Host) -> &mut Self {
        let entries = self.hosts.iter_mut().filter(|(name, _)| *name == host.name);
        entries.for_each(|(_, entry)| drop(entry.remove("name")));
        self
    }

    pub fn remove(&mut self, host: &Host) -> &mut Self {
        self.hosts.retain(|(name, _)| *name != host.name);
        self
    }

    /// Writes `hosts.toml`. Call it again after a change.
    pub fn write(&self) {
        let mut file = self.settings.clone();
        let hosts = self.hosts.iter().map(|(_, entry)| entry.clone().into());
        file.insert("host".into(), Value::Array(hosts.collect()));
        fs::write(&self.path, file.to_string()).unwrap();
    }

    fn add(&mut self, Host { name, ip, .. }: &Host, role: &str) -> &mut Self {
        let entry = parse(&format!(
            "name = '{name}'\naddress = '{ip}'\nrole = '{role}'"
        ));
        self.hosts.push((name.clone(), entry));
        self
    }
}

fn parse(toml: &str) -> Table {
    toml.parse()
        .unwrap_or_else(|error| panic!("bad TOML in a test: {error}"))
}

fn merge(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(inner)), Value::Table(change)) => merge(inner, change),
            (_, change) => drop(base.insert(key, change)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_leaves_its_neighbours() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Inventory::new(file.path().into())
            .set("ssh.user = 'ops'")
            .write();
        let written = parse(&fs::read_to_string(file).unwrap());
        assert_eq!(written["ssh"]["user"].as_str(), Some("ops"));
        assert_eq!(written["ssh"]["key"].as_str(), Some("id_ed25519"));
    }
}
