//! Hosts, and the groups and defaults that they inherit from.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    net::IpAddr,
    ops::Range,
};

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{
    Destination, Flags, HostPath, LabelKey, LabelValue, NodeName, PerFamily, Ssh, Taint, ranges,
    ssh,
};
use crate::{
    Error, Source,
    check::{Check, Waiver},
    schema::shapes,
};

#[derive(Debug, Clone)]
pub struct Host {
    pub name: Option<NodeName>,
    /// `None` is the machine that kbundle runs on.
    pub address: Option<Destination>,
    pub role: Role,
    pub groups: Vec<String>,
    /// An unmanaged host is read, and never changed.
    pub managed: bool,
    /// Whether its hostname is to be its node's name.
    pub set_hostname: bool,
    /// It also gets the images for other roles and groups, as the one node of `kbundle test` must.
    pub takes_all_images: bool,
    pub ssh: Ssh,
    pub node_ips: Vec<IpAddr>,
    pub labels: BTreeMap<LabelKey, LabelValue>,
    pub taints: Vec<Taint>,
    pub kubelet_args: Flags,
    pub dirs: Directories,
    /// A runtime that the site installed.
    pub cri_socket: Option<HostPath>,
    pub cgroup_driver: Option<CgroupDriver>,
    pub skip_checks: BTreeSet<Check>,
    /// From the most general to the host's own.
    pub merges: Vec<HostMerge>,
}

impl Host {
    /// What to call the host before it has said its name.
    pub fn label(&self) -> String {
        let address = || {
            self.address
                .as_ref()
                .map_or("localhost".to_owned(), Destination::to_string)
        };
        self.name.as_ref().map_or_else(address, NodeName::to_string)
    }

    pub fn role_and_groups(&self) -> impl Iterator<Item = &str> {
        [self.role.as_str()]
            .into_iter()
            .chain(self.groups.iter().map(String::as_str))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Role {
    ControlPlane,
    Worker,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ControlPlane => "control-plane",
            Self::Worker => "worker",
        }
    }
}

impl TryFrom<String> for Role {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.to_ascii_lowercase().replace(['-', '_', ' '], "") {
            "controlplane" | "master" => Ok(Self::ControlPlane),
            "worker" | "node" => Ok(Self::Worker),
            _ => Err(format!(
                r#"{text:?} is not a role: write "control-plane" or "worker""#
            )),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Directories {
    #[schemars(with = "Option<String>")]
    pub containerd: Option<HostPath>,
    #[schemars(with = "Option<String>")]
    pub kubelet: Option<HostPath>,
    /// kbundle's store.
    #[schemars(with = "Option<String>")]
    pub store: Option<HostPath>,
}

/// Settings in upstream's own spelling, merged into what kbundle generates.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HostMerge {
    /// kubeadm's InitConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    pub init: toml::Table,
    /// kubeadm's JoinConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    pub join: toml::Table,
    /// KubeletConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    pub kubelet: toml::Table,
    /// containerd's config.toml.
    #[schemars(with = "shapes::AnyTable")]
    pub containerd: toml::Table,
}

/// A `[[host]]`, a `[group.NAME]` or `[defaults]`.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    /// The node's name, perhaps with a range: `w[01-20]`.
    #[schemars(with = "Option<String>")]
    name: Option<Spanned<String>>,
    /// `[user@]host[:port]`, perhaps with a range: `10.0.0.[21-40]`.
    #[schemars(with = "Option<String>")]
    pub address: Option<Spanned<String>>,
    #[schemars(with = "Option<shapes::PerFamily>")]
    node_ip: Option<Spanned<toml::Value>>,
    /// This is the machine that kbundle runs on.
    #[schemars(with = "Option<bool>")]
    local: Option<Spanned<bool>>,
    #[schemars(with = "Option<Vec<String>>")]
    pub groups: Option<Spanned<Vec<String>>>,
    #[schemars(with = "Option<shapes::RoleName>")]
    role: Option<Role>,
    /// `false` for a node that kbundle must never change.
    managed: Option<bool>,
    /// Make its hostname its node's name.
    set_hostname: Option<bool>,
    ssh: ssh::Table,
    #[schemars(with = "BTreeMap<String, String>")]
    labels: BTreeMap<LabelKey, LabelValue>,
    /// Each as `key=value:Effect`.
    #[schemars(with = "Vec<String>")]
    taints: Vec<Taint>,
    #[schemars(with = "shapes::FlagTable")]
    kubelet_args: Flags,
    /// Data directories.
    dirs: Directories,
    /// A runtime that the site installed.
    #[schemars(with = "Option<String>")]
    cri_socket: Option<Socket>,
    cgroup_driver: Option<CgroupDriver>,
    /// Checks to waive.
    #[schemars(with = "Vec<shapes::CheckName>")]
    skip_checks: Vec<Waiver>,
    merge: HostMerge,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Socket(HostPath);

impl TryFrom<String> for Socket {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim_start_matches("unix://")
            .to_owned()
            .try_into()
            .map(Self)
    }
}

/// What hosts inherit.
pub(super) struct Shared {
    pub ssh: ssh::Table,
    pub merge: HostMerge,
    pub defaults: Option<Spanned<Table>>,
    pub groups: BTreeMap<String, Spanned<Table>>,
}

/// Every host, with its place in the file.
pub(super) fn resolve(
    tables: Vec<Spanned<Table>>,
    shared: &Shared,
    source: &Source,
) -> Result<Vec<(Host, Range<usize>)>, Error> {
    for table in shared.defaults.iter().chain(shared.groups.values()) {
        if let Some(span) = table.get_ref().identity_span() {
            return Err(source.error(span, "this belongs to one host: move it to its [[host]]"));
        }
    }
    if let Some((_, group)) = shared
        .groups
        .iter()
        .find(|(name, _)| Role::try_from(name.to_string()).is_ok_and(|role| role.as_str() != *name))
    {
        return Err(source.error(
            group.span(),
            "name the group of a whole role `control-plane` or `worker`",
        ));
    }
    super::expansion::check(&tables, shared, source)?;
    let mut hosts = Vec::new();
    let mut taken = HashMap::new();
    for table in &tables {
        for host in table
            .get_ref()
            .expand(inherit(table, shared, source)?, source)?
        {
            let place = host
                .0
                .address
                .as_ref()
                .map(|address| (address.to_string(), host.0.ssh.jump.clone()));
            let keys = [
                ("address", Some(format!("{place:?}").to_lowercase())),
                ("name", host.0.name.as_ref().map(NodeName::to_string)),
            ];
            for (what, key) in keys {
                if let Some(other) = key.and_then(|key| taken.insert((what, key), host.0.label())) {
                    return Err(source.error(
                        host.1,
                        format!("this host has the same {what} as {other}: list each host once"),
                    ));
                }
            }
            hosts.push(host);
        }
    }
    Ok(hosts)
}

/// A host with all but its identity, and the SSH settings that complete its address.
struct Template {
    host: Host,
    ssh: ssh::Table,
    span: Range<usize>,
}

fn inherit(table: &Spanned<Table>, shared: &Shared, source: &Source) -> Result<Template, Error> {
    let own = table.get_ref();
    let groups = own
        .groups
        .as_ref()
        .map(|groups| groups.get_ref().clone())
        .unwrap_or_default();
    let group = |name: &str| shared.groups.get(name).map(Spanned::get_ref);
    if let (Some(listed), Some(unknown)) = (
        &own.groups,
        groups.iter().find(|name| group(name).is_none()),
    ) {
        return Err(source.error(
            listed.span(),
            format!(
                "there is no group {unknown:?}: add a [group.{unknown}] table, even an empty one"
            ),
        ));
    }
    let defaults = shared.defaults.as_ref().map(Spanned::get_ref);
    let named = || groups.iter().filter_map(|name| group(name));
    let role = defaults
        .into_iter()
        .chain(named())
        .chain([own])
        .filter_map(|layer| layer.role)
        .next_back();
    let role = role.ok_or_else(|| {
        source.error(
            table.span(),
            r#"this host needs role = "control-plane" or "worker""#,
        )
    })?;
    let layers: Vec<_> = defaults
        .into_iter()
        .chain(group(role.as_str()))
        .chain(named())
        .chain([own])
        .collect();

    fn last<T>(layers: &[&Table], get: impl Fn(&Table) -> Option<T>) -> Option<T> {
        layers.iter().rev().find_map(|layer| get(layer))
    }
    let taints = layers
        .iter()
        .flat_map(|layer| &layer.taints)
        .map(|taint| ((&taint.key, taint.effect), taint.clone()));
    let ssh = layers.iter().fold(shared.ssh.clone(), |below, layer| {
        layer.ssh.clone().over(&below)
    });
    let host = Host {
        name: None,
        address: None,
        node_ips: Vec::new(),
        role,
        takes_all_images: false,
        managed: last(&layers, |layer| layer.managed).unwrap_or(true),
        set_hostname: last(&layers, |layer| layer.set_hostname).unwrap_or(false),
        ssh: ssh.resolve(source)?,
        labels: layers
            .iter()
            .flat_map(|layer| layer.labels.clone())
            .collect(),
        taints: taints.collect::<BTreeMap<_, _>>().into_values().collect(),
        kubelet_args: layers
            .iter()
            .flat_map(|layer| layer.kubelet_args.clone())
            .collect(),
        dirs: Directories {
            containerd: last(&layers, |layer| layer.dirs.containerd.clone()),
            kubelet: last(&layers, |layer| layer.dirs.kubelet.clone()),
            store: last(&layers, |layer| layer.dirs.store.clone()),
        },
        cri_socket: last(&layers, |layer| layer.cri_socket.clone()).map(|socket| socket.0),
        cgroup_driver: last(&layers, |layer| layer.cgroup_driver),
        skip_checks: layers
            .iter()
            .flat_map(|layer| &layer.skip_checks)
            .map(|waiver| waiver.0)
            .collect(),
        merges: [&shared.merge]
            .into_iter()
            .chain(layers.iter().map(|layer| &layer.merge))
            .cloned()
            .collect(),
        groups,
    };
    Ok(Template {
        host,
        ssh,
        span: table.span(),
    })
}

impl Table {
    fn identity_span(&self) -> Option<Range<usize>> {
        let spans = [
            self.name.as_ref().map(Spanned::span),
            self.address.as_ref().map(Spanned::span),
            self.node_ip.as_ref().map(Spanned::span),
            self.local.as_ref().map(Spanned::span),
            self.groups.as_ref().map(Spanned::span),
        ];
        spans.into_iter().flatten().next()
    }

    /// One host for each address in the table's range, with the place to point at.
    fn expand(
        &self,
        template: Template,
        source: &Source,
    ) -> Result<Vec<(Host, Range<usize>)>, Error> {
        let local = self.local.as_ref().is_some_and(|local| *local.get_ref());
        let addresses = match &self.address {
            Some(address) if local => {
                return Err(source.error(
                    address.span(),
                    "a local host has no address: write node-ip to choose its IP",
                ));
            }
            Some(address) => each(address, source, |text| {
                Destination::try_from(text).map(Some)
            })?,
            None if local => vec![None],
            None => {
                return Err(
                    source.error(template.span, "this host needs an address, or local = true")
                );
            }
        };
        let same_count = |span, count| {
            match count == addresses.len() {
            true => Ok(()),
            false => Err(source.error(span, format!("this stands for {count} hosts, and the address for {}: give both the same count", addresses.len()))),
        }
        };
        let mut hosts: Vec<_> = addresses
            .iter()
            .map(|address| Host {
                address: address
                    .clone()
                    .map(|address| template.ssh.complete(address)),
                ..template.host.clone()
            })
            .collect();
        if let Some(name) = &self.name {
            let names = each(name, source, NodeName::try_from)?;
            same_count(name.span(), names.len())?;
            hosts
                .iter_mut()
                .zip(names)
                .for_each(|(host, name)| host.name = Some(name));
        }
        if let Some(node_ip) = &self.node_ip {
            let ips = match node_ip.get_ref() {
                toml::Value::String(text) => each(
                    &Spanned::new(node_ip.span(), text.clone()),
                    source,
                    |text| PerFamily::try_from(toml::Value::from(text)),
                )?,
                list => vec![
                    PerFamily::try_from(list.clone())
                        .map_err(|problem| source.error(node_ip.span(), problem))?,
                ],
            };
            same_count(node_ip.span(), ips.len())?;
            hosts
                .iter_mut()
                .zip(ips)
                .for_each(|(host, ips)| host.node_ips = ips.0);
        }
        let span = self.identity_span().unwrap_or(template.span);
        Ok(hosts.into_iter().map(|host| (host, span.clone())).collect())
    }
}

fn each<T>(
    text: &Spanned<String>,
    source: &Source,
    parse: impl Fn(String) -> Result<T, String>,
) -> Result<Vec<T>, Error> {
    let parsed =
        ranges::expand(text.get_ref()).and_then(|texts| texts.into_iter().map(parse).collect());
    parsed.map_err(|problem| source.error(text.span(), problem))
}
