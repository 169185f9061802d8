//! `hosts.toml`: the cluster's settings and its hosts.

mod addon;
mod backup;
mod cluster;
mod expansion;
mod host;
mod ranges;
mod registry;
mod relay;
mod single_node;
mod ssh;
#[cfg(test)]
mod tests;
mod upgrade;
mod values;

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

pub use addon::{DataKind, SiteAddon};
pub use backup::Backups;
pub use cluster::*;
pub(crate) use expansion::size;
pub use host::{CgroupDriver, Directories, Host, HostMerge, Role};
pub use registry::{Registry, RegistryAddress};
pub use relay::Relay;
use schemars::JsonSchema;
use serde::Deserialize;
pub use ssh::{Destination, Password, Ssh};
use toml::Spanned;
pub use upgrade::{Hook, HookPlace, Upgrade};
pub use values::*;

use crate::{Error, Source, schema::shapes};

const SCHEMA: u32 = 1;
/// Of one kind. Each takes a pass over the file, to find its line.
const WARNINGS: usize = 20;

/// An inventory with its groups, ranges and paths worked out.
#[derive(Debug, Clone)]
pub struct Inventory {
    pub cluster: Cluster,
    pub hosts: Vec<Host>,
    pub registry: Option<Registry>,
    pub relay: Relay,
    pub upgrade: Upgrade,
    pub backups: Backups,
    pub addons: BTreeMap<String, SiteAddon>,
    /// An OpenSSH allowed-signers file. With it, only bundles that one of its keys signed are taken.
    pub signers: Option<PathBuf>,
    /// `kbundle load` may put images, which nobody has signed, on a cluster that has signers.
    pub allow_load: bool,
    /// What is allowed but probably not meant.
    pub warnings: Vec<String>,
}

/// Read first: a later schema's new keys must not be reported as typos.
#[derive(Deserialize)]
struct Versioned {
    schema: Option<Spanned<u32>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[schemars(title = "hosts.toml", extend("required" = ["host"]))]
pub(crate) struct File {
    #[serde(rename = "schema")]
    #[schemars(with = "Option<shapes::FormatVersion>")]
    _schema: Option<u32>,
    /// An allowed-signers file: only bundles that it vouches for are taken.
    signers: Option<PathBuf>,
    /// Let `kbundle load` bring unsigned images, although the cluster has signers.
    #[serde(default)]
    allow_load: bool,
    #[serde(default)]
    cluster: cluster::Table,
    #[serde(default)]
    ssh: ssh::Table,
    /// Settings in upstream's spelling.
    #[serde(default)]
    merge: cluster::MergeTable,
    /// Hosts pull the bundle's images from here.
    registry: Option<registry::Table>,
    #[serde(default)]
    relay: Relay,
    #[serde(default)]
    upgrade: upgrade::Table,
    #[serde(default)]
    backup: backup::Table,
    /// By the name of one of the bundle's add-ons.
    #[serde(default)]
    addon: BTreeMap<String, addon::Table>,
    #[schemars(with = "Option<host::Table>")]
    defaults: Option<Spanned<host::Table>>,
    /// What the hosts of a group, or of a role, inherit.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, host::Table>")]
    group: BTreeMap<String, Spanned<host::Table>>,
    #[serde(default)]
    #[schemars(with = "Vec<host::Table>")]
    host: Vec<Spanned<host::Table>>,
}

impl Inventory {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&Source::read(path)?)
    }

    pub fn parse(source: &Source) -> Result<Self, Error> {
        source.check_size()?;
        if let Some(schema) = source
            .parse::<Versioned>()?
            .schema
            .filter(|schema| *schema.get_ref() != SCHEMA)
        {
            let message =
                format!("this kbundle reads schema {SCHEMA}: use a newer one for this file");
            return Err(source.error(schema.span(), message));
        }
        let file: File = source.parse()?;
        let (cluster_merge, host_merge) = file.merge.split();
        let cluster = file.cluster.resolve(cluster_merge, source)?;
        let shared = host::Shared {
            ssh: file.ssh,
            merge: host_merge,
            defaults: file.defaults,
            groups: file.group,
        };
        let hosts = host::resolve(file.host, &shared, source)?;

        let is_control_plane = |(host, _): &&(Host, _)| host.role == Role::ControlPlane;
        let control_planes = hosts.iter().filter(is_control_plane).count();
        let last = hosts
            .iter()
            .rfind(is_control_plane)
            .map(|(_, span)| span.clone());
        let used = HashSet::<_>::from_iter(hosts.iter().flat_map(|(host, _)| &host.groups));
        let is_used = |name: &String| Role::try_from(name.clone()).is_ok() || used.contains(name);
        let unused = shared.groups.iter().filter(|(name, _)| !is_used(name));
        let mut warnings = Vec::from_iter(unused.take(WARNINGS).map(|(name, table)| {
            let message = format!("no host is in this group: give one groups = [{name:?}]");
            source.error(table.span(), message).to_string()
        }));
        if control_planes == 0 {
            let message = "no host is a control plane: add a [[host]] with an address and role = \"control-plane\" \
                           (and managed = false, if kbundle must not change it)";
            return Err(source.error(0..0, message));
        } else if control_planes.is_multiple_of(2) {
            let message = format!(
                "{control_planes} control planes survive no more failures than {}: use an odd number",
                control_planes - 1
            );
            warnings.push(source.error(last.unwrap_or_default(), message).to_string());
        }
        Ok(Self {
            cluster,
            hosts: hosts.into_iter().map(|(host, _)| host).collect(),
            registry: file
                .registry
                .map(|table| table.resolve(source))
                .transpose()?,
            relay: file.relay,
            upgrade: file.upgrade.resolve(source)?,
            backups: file.backup.into(),
            addons: file
                .addon
                .into_iter()
                .map(|(name, table)| Ok((name, table.resolve(source)?)))
                .collect::<Result<_, Error>>()?,
            signers: file.signers.map(|path| source.resolve(path)),
            allow_load: file.allow_load,
            warnings,
        })
    }
}
