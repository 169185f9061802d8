//! An inventory in the making, and what could not go into it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use kbundle_bundles::Platform;

use super::{cluster_name, reason::Reason, tree::Tree};
use crate::{
    Error, Source,
    inventory::{self, Destination, Inventory, Role},
    limits::{HOSTS, SETTINGS},
    manifest::KubernetesVersion,
};

/// By dotted key, as `hosts.toml` spells it.
pub type Settings = BTreeMap<&'static str, toml::Value>;

#[derive(Default)]
pub struct Draft {
    pub cluster: Settings,
    pub hosts: Vec<Settings>,
    pub kubernetes: Option<String>,
    pub platforms: BTreeSet<Platform>,
    pub left: BTreeMap<Reason, BTreeSet<String>>,
    /// The text of an audit policy, if the cluster kept an audit log.
    pub audit_policy: Option<String>,
    /// The control planes that were workers too.
    working_control_planes: usize,
    /// The hosts so far, with a role or without, and the size of their settings.
    listed: (usize, usize),
}

pub fn too_many_hosts() -> String {
    format!("it is over the limit of {HOSTS} hosts; check its ranges")
}

/// The roles that a host had.
#[derive(Clone, Copy)]
pub struct Roles {
    pub control_plane: bool,
    pub worker: bool,
    /// `None` where the installer has no such role.
    pub etcd: Option<bool>,
}

impl Draft {
    pub fn leave(&mut self, reason: Reason, what: impl Into<String>) {
        self.left.entry(reason).or_default().insert(what.into());
    }

    pub fn leave_rest(&mut self, tree: &Tree) {
        for setting in tree.remaining() {
            self.leave(Reason::for_dropping(&setting), setting.path);
        }
    }

    /// Lists a value that is set but has no text, such as a vault's or a template.
    pub fn text_of(&mut self, from: &Tree) -> Option<String> {
        let text = from.text().filter(|_| from.to_toml().is_some());
        if text.is_none() && !from.is_empty() {
            self.leave(Reason::Value, &from.path);
        }
        text
    }

    pub fn set_cluster(&mut self, key: &'static str, from: Tree) {
        let trial = |value: &_| {
            format!("cluster.{key} = {value}\nhost = [{{ address = 'a', role = 'control-plane' }}]")
        };
        if let Some(value) = self.checked(&from, from.to_toml(), trial) {
            self.cluster.insert(key, value);
        }
    }

    /// Keeps a name that somebody chose.
    pub fn name_the_cluster(&mut self) {
        let given = self.cluster.get("name").and_then(toml::Value::as_str);
        if given.is_none_or(|name| cluster_name::DEFAULTS.contains(&name)) {
            self.cluster
                .insert("name", cluster_name::unique("cluster").into());
        }
    }

    pub fn set_host(&mut self, host: &mut Settings, key: &'static str, from: Tree) {
        let value = match key {
            "ssh.key" if from.text().is_some_and(|it| it.contains("PRIVATE KEY")) => {
                return self.leave(Reason::Secret, from.path);
            }
            // Nothing says which directory the other installer ran in.
            "ssh.key" if from.text().is_some_and(|it| !it.starts_with(['/', '~'])) => None,
            "ssh.port" => from
                .text()
                .and_then(|it| it.parse::<i64>().ok())
                .map(Into::into),
            _ => from.to_toml(),
        };
        let trial =
            |value: &_| format!("[[host]]\naddress = 'a'\nrole = 'control-plane'\n{key} = {value}");
        if let Some(value) = self.checked(&from, value, trial) {
            host.insert(key, value);
        }
    }

    pub fn set_all_hosts(&mut self, key: &'static str, from: Tree) {
        let mut shared = Settings::new();
        if from.weight() > 10 {
            return self.leave(Reason::Value, from.path);
        }
        self.set_host(&mut shared, key, from);
        for host in &mut self.hosts {
            host.extend(shared.clone());
        }
    }

    /// Keeps a value if the inventory's own reader takes it.
    fn checked(
        &mut self,
        from: &Tree,
        value: Option<toml::Value>,
        trial: impl Fn(&toml::Value) -> String,
    ) -> Option<toml::Value> {
        // A label needs no value.
        if from.is_empty() && from.entries().is_empty() {
            return None;
        }
        let is_valid = |value: &_| {
            Source::from_bytes(Path::new(""), trial(value).as_bytes())
                .is_ok_and(|it| Inventory::parse(&it).is_ok())
        };
        let value = value.filter(is_valid);
        if value.is_none() {
            self.leave(Reason::Value, &from.path);
        }
        value
    }

    pub fn set_kubernetes(&mut self, from: Tree) {
        match from.text() {
            Some(text) if text.parse::<KubernetesVersion>().is_ok() => {
                self.kubernetes = Some(text.trim_start_matches('v').to_owned())
            }
            _ if from.is_empty() => {}
            _ => self.leave(Reason::Version, from.path),
        }
    }

    /// Adds a host that is reached at `address`, or without one is the machine that kbundle runs on.
    pub fn add_host(
        &mut self,
        mut host: Settings,
        address: Option<&str>,
        roles: Roles,
        source: &Source,
    ) -> Result<(), Error> {
        self.listed.0 += 1;
        self.listed.1 += inventory::size(&host);
        if self.listed.0 > HOSTS {
            return Err(source.error(0..0, too_many_hosts()));
        } else if self.listed.1 > 4 * SETTINGS {
            let message = format!(
                "its hosts' settings are over the limit of {} MiB in all; convert it with fewer labels",
                (4 * SETTINGS) >> 20
            );
            return Err(source.error(0..0, message));
        }
        let label = host
            .get("name")
            .and_then(toml::Value::as_str)
            .or(address.map(|it| it.strip_suffix(":22").unwrap_or(it)))
            .unwrap_or("localhost")
            .to_owned();
        if roles.etcd.is_some_and(|etcd| etcd != roles.control_plane) {
            self.leave(Reason::Etcd, &label);
        }
        let role = match roles {
            Roles {
                control_plane: true,
                ..
            } => Role::ControlPlane,
            Roles { worker: true, .. } => Role::Worker,
            _ => {
                self.leave(Reason::NoRole, label);
                return Ok(());
            }
        };
        if roles.control_plane && roles.worker {
            self.working_control_planes += 1;
            self.leave(Reason::Schedule, label);
        }
        host.insert("role", role.as_str().into());
        match address.map(|text| Destination::try_from(text.to_owned())) {
            None => {
                host.retain(|key, _| !key.starts_with("ssh."));
                host.insert("local", true.into());
            }
            Some(Ok(Destination {
                user,
                host: address,
                port,
            })) => {
                host.extend(user.map(|user| ("ssh.user", user.into())));
                host.extend(port.map(|port| ("ssh.port", i64::from(port).into())));
                host.insert("address", address.into());
            }
            Some(Err(problem)) => {
                return Err(source.error(0..0, format!("{problem}: correct it there")));
            }
        }
        if host.get("node-ip") == host.get("address") {
            host.remove("node-ip");
        }
        self.hosts.push(host);
        Ok(())
    }

    /// Settles what depends on all hosts.
    pub fn finish(mut self, source: &Source) -> Result<Self, Error> {
        // sealos may list a node a second time, for its registry.
        if let Some(idle) = self.left.get_mut(&Reason::NoRole) {
            let addresses = self
                .hosts
                .iter()
                .filter_map(|it| it.get("address")?.as_str());
            for address in addresses {
                idle.remove(address);
            }
        }
        self.left.retain(|_, what| !what.is_empty());
        let is_worker = |host: &Settings| {
            host.get("role").and_then(toml::Value::as_str) == Some(Role::Worker.as_str())
        };
        self.hosts.sort_by_key(is_worker);
        match self.hosts.iter().filter(|host| !is_worker(host)).count() {
            0 => {
                return Err(source.error(
                    0..0,
                    "it names no control plane: give at least one host that role or group",
                ));
            }
            count if count == self.working_control_planes => {
                self.left.remove(&Reason::Schedule);
                self.cluster
                    .insert("schedule-on-control-planes", true.into());
            }
            _ => {}
        }
        Ok(self)
    }
}
