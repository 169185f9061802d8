//! The settings that a whole cluster shares.

use std::{fs, net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{DnsName, Endpoint, Flags, HostMerge, HostPath, PerFamily, San};
use crate::{Error, Source, schema::shapes};

/// What is `None` here is read from the cluster if it exists, and otherwise has a default.
#[derive(Debug, Clone, Default)]
pub struct Cluster {
    pub name: Option<DnsName>,
    pub pod_cidrs: Option<Vec<IpNet>>,
    pub service_cidrs: Option<Vec<IpNet>>,
    pub dns_domain: Option<DnsName>,
    pub api_name: Option<DnsName>,
    pub vip: Option<IpAddr>,
    pub endpoint: Option<Endpoint>,
    pub floating_ip: Option<IpAddr>,
    pub pod_network: Option<PodNetwork>,
    /// Besides the cluster's own nodes and pods, who may connect to a pod's address.
    pub pod_sources: Vec<IpNet>,
    pub network_policy: Option<NetworkPolicy>,
    pub kube_proxy: Option<KubeProxy>,
    pub corefile: Option<String>,
    pub node_names: NodeNames,
    pub schedule_on_control_planes: Option<bool>,
    pub profile: Option<Profile>,
    pub ca: Option<Authority>,
    pub cert_sans: Vec<San>,
    pub api_server: Component,
    pub controller_manager: Component,
    pub scheduler: Component,
    pub etcd: Etcd,
    pub merge: ClusterMerge,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PodNetwork {
    Default,
    None,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KubeProxy {
    Iptables,
    Nftables,
    Ipvs,
    None,
}

/// What the API does with a NetworkPolicy that nothing would enforce.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NetworkPolicy {
    Refuse,
    Ignore,
}

/// Where a node without a `name` gets one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeNames {
    #[default]
    Hostname,
    Ip,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    Cis,
}

/// Where the API server's audit log goes and how much of it stays, unless the inventory says otherwise.
pub mod audit_log {
    pub const PATH: &str = "/var/log/kubernetes/audit/audit.log";
    pub const DAYS: &str = "30";
    pub const FILES: &str = "10";
    pub const MEGABYTES: &str = "100";
}

/// A site's CA. Its files are read only to create the cluster, so later runs do without the key.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Authority {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Clone, Default)]
pub struct Component {
    pub args: Flags,
    pub files: Vec<MountedFile>,
}

/// A file that each control plane gets, and that a component sees at the same path.
#[derive(Clone)]
pub struct MountedFile {
    pub to: HostPath,
    pub text: String,
}

impl std::fmt::Debug for MountedFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.to.fmt(f)
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub struct Etcd {
    #[schemars(with = "shapes::FlagTable")]
    pub args: Flags,
    #[schemars(with = "Option<String>")]
    pub data_dir: Option<HostPath>,
}

/// Settings in upstream's own spelling, merged into what kbundle generates.
#[derive(Debug, Clone, Default)]
pub struct ClusterMerge {
    pub cluster: toml::Table,
    pub kube_proxy: toml::Table,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct MergeTable {
    /// kubeadm's ClusterConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    cluster: toml::Table,
    /// KubeProxyConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    kube_proxy: toml::Table,
    /// kubeadm's InitConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    init: toml::Table,
    /// kubeadm's JoinConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    join: toml::Table,
    /// KubeletConfiguration.
    #[schemars(with = "shapes::AnyTable")]
    kubelet: toml::Table,
    /// containerd's config.toml.
    #[schemars(with = "shapes::AnyTable")]
    containerd: toml::Table,
}

impl MergeTable {
    pub fn split(self) -> (ClusterMerge, HostMerge) {
        let Self {
            cluster,
            kube_proxy,
            init,
            join,
            kubelet,
            containerd,
        } = self;
        (
            ClusterMerge {
                cluster,
                kube_proxy,
            },
            HostMerge {
                init,
                join,
                kubelet,
                containerd,
            },
        )
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    #[schemars(with = "Option<String>")]
    name: Option<DnsName>,
    #[schemars(with = "Option<shapes::PerFamily>")]
    pod_cidr: Option<PerFamily<IpNet>>,
    #[schemars(with = "Option<shapes::PerFamily>")]
    service_cidr: Option<PerFamily<IpNet>>,
    #[schemars(with = "Option<String>")]
    dns_domain: Option<DnsName>,
    /// The API's name in each host's /etc/hosts.
    #[schemars(with = "Option<String>")]
    api_name: Option<DnsName>,
    /// The virtual IP inside each worker.
    vip: Option<IpAddr>,
    /// `host:port` of the site's own load balancer.
    #[schemars(with = "Option<String>")]
    endpoint: Option<Spanned<Endpoint>>,
    /// An address on the control planes' segment, which one of them holds.
    floating_ip: Option<IpAddr>,
    pod_network: Option<PodNetwork>,
    /// Further addresses and ranges that may connect to pods.
    #[schemars(with = "Vec<String>")]
    pod_sources: Vec<Range>,
    network_policy: Option<NetworkPolicy>,
    kube_proxy: Option<KubeProxy>,
    /// A file that replaces CoreDNS's configuration.
    #[schemars(with = "Option<String>")]
    corefile: Option<Spanned<PathBuf>>,
    node_names: NodeNames,
    /// Control planes run ordinary pods.
    schedule_on_control_planes: Option<bool>,
    profile: Option<Profile>,
    ca: Option<Authority>,
    /// Further names in the API server's certificate.
    #[schemars(with = "Vec<String>")]
    cert_sans: Vec<San>,
    api_server: ComponentTable,
    controller_manager: ComponentTable,
    scheduler: ComponentTable,
    etcd: Etcd,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct ComponentTable {
    #[schemars(with = "shapes::FlagTable")]
    args: Flags,
    /// Mounted at the same path.
    files: Vec<FileTable>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FileTable {
    #[schemars(with = "String")]
    from: Spanned<PathBuf>,
    #[schemars(with = "String")]
    to: HostPath,
}

/// A range of addresses, or a single one.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Range(IpNet);

impl TryFrom<String> for Range {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let range = text.parse().or(text.parse::<IpAddr>().map(IpNet::from));
        range.map(Self).map_err(|_| {
            format!(
                "{text:?} is no address or range: write one like \"10.0.0.9\" or \"10.0.0.0/24\""
            )
        })
    }
}

impl Table {
    pub fn resolve(self, merge: ClusterMerge, source: &Source) -> Result<Cluster, Error> {
        if let (Some(endpoint), Some(_)) = (&self.endpoint, self.vip) {
            return Err(source.error(
                endpoint.span(),
                "a site's own balancer replaces the VIP: keep either `endpoint` or `vip`",
            ));
        }
        let component = |table: ComponentTable| {
            let files = table.files.into_iter().map(|file| {
                Ok(MountedFile {
                    text: read(&file.from, source)?,
                    to: file.to,
                })
            });
            Ok::<_, Error>(Component {
                args: table.args,
                files: files.collect::<Result<_, Error>>()?,
            })
        };
        Ok(Cluster {
            name: self.name,
            pod_cidrs: self.pod_cidr.map(|ranges| ranges.0),
            service_cidrs: self.service_cidr.map(|ranges| ranges.0),
            dns_domain: self.dns_domain,
            api_name: self.api_name,
            vip: self.vip,
            floating_ip: self.floating_ip,
            endpoint: self.endpoint.map(Spanned::into_inner),
            pod_network: self.pod_network,
            pod_sources: self.pod_sources.into_iter().map(|range| range.0).collect(),
            network_policy: self.network_policy,
            kube_proxy: self.kube_proxy,
            corefile: self.corefile.map(|path| read(&path, source)).transpose()?,
            node_names: self.node_names,
            schedule_on_control_planes: self.schedule_on_control_planes,
            profile: self.profile,
            ca: self.ca.map(|ca| Authority {
                cert: source.resolve(&ca.cert),
                key: source.resolve(&ca.key),
            }),
            cert_sans: self.cert_sans,
            api_server: component(self.api_server)?,
            controller_manager: component(self.controller_manager)?,
            scheduler: component(self.scheduler)?,
            etcd: self.etcd,
            merge,
        })
    }
}

pub(super) fn read(path: &Spanned<PathBuf>, source: &Source) -> Result<String, Error> {
    let full = source.resolve(path.get_ref());
    if let Err(error) = fs::File::open(&full) {
        return Err(source.error(
            path.span(),
            format!("cannot read {}: {error}", full.display()),
        ));
    }
    Ok(Source::read(&full)?.text().to_owned())
}
