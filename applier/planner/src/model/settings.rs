//! The cluster's settings: read from it if it exists, else from the inventory and the defaults.

use std::{
    fmt::Display,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use kbundle_manifests::{
    Check,
    inventory::{API_PORT, Cluster, Endpoint, Inventory, KubeProxy, PodNetwork, Role},
};
use kbundle_protocol::{DEFAULT_CLUSTER_NAME, paths};
use serde_json::{Value, json};

use super::{data_dirs::etcd_directory, host::ObservedHost};
use crate::{
    kube::{ClusterState, Overlay, Record},
    problem::Problem,
};

const DNS_DOMAIN: &str = "cluster.local";
const API_NAME: &str = "apiserver.cluster.local";

struct FamilyDefaults {
    pods: IpNet,
    services: IpNet,
    vip: IpAddr,
}

const fn defaults(ipv6: bool) -> FamilyDefaults {
    match ipv6 {
        false => FamilyDefaults {
            pods: IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16)),
            services: IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 16)),
            vip: IpAddr::V4(Ipv4Addr::new(10, 103, 97, 2)),
        },
        true => FamilyDefaults {
            pods: IpNet::V6(Ipv6Net::new_assert(
                Ipv6Addr::new(0xfd00, 0x10, 0x244, 0, 0, 0, 0, 0),
                56,
            )),
            services: IpNet::V6(Ipv6Net::new_assert(
                Ipv6Addr::new(0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0),
                112,
            )),
            vip: IpAddr::V6(Ipv6Addr::new(0xfd00, 0x10, 0x103, 0, 0, 0, 0x97, 2)),
        },
    }
}

#[derive(Debug, Clone)]
pub struct Settings {
    pub name: String,
    pub pod_cidrs: Vec<IpNet>,
    /// The first one's family is the cluster's primary one.
    pub service_cidrs: Vec<IpNet>,
    pub dns_domain: String,
    pub endpoint: Endpoint,
    pub etcd_directory: PathBuf,
    /// Whether kbundle created or adopted the cluster, or is about to.
    pub ours: bool,
    pub record: Record,
}

/// The VIP that goes with this endpoint, where nothing names another.
pub fn default_vip(endpoint: &Endpoint) -> Option<IpAddr> {
    (endpoint.host == API_NAME).then_some(defaults(false).vip)
}

impl Settings {
    pub fn new(
        inventory: &Inventory,
        hosts: &[ObservedHost],
        cluster: Option<&ClusterState>,
        record: Option<&Record>,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let wanted = &inventory.cluster;
        let Some(cluster) = cluster else {
            return Self::for_new_cluster(wanted, hosts);
        };
        let settings = Self::of(cluster, record, wanted, problems);
        problems.extend(settings.contradictions(wanted));
        settings
    }

    fn for_new_cluster(wanted: &Cluster, hosts: &[ObservedHost]) -> Self {
        let first = hosts
            .iter()
            .find(|host| host.config.role == Role::ControlPlane);
        let first_ips = first.map(|first| match &first.config.node_ips[..] {
            [] => Vec::from_iter(first.arrival),
            given => given.to_vec(),
        });
        let families: Vec<bool> = match (
            wanted.service_cidrs.as_ref().or(wanted.pod_cidrs.as_ref()),
            first_ips,
        ) {
            (Some(ranges), _) => ranges.iter().map(|range| range.addr().is_ipv6()).collect(),
            (None, Some(ips)) if !ips.is_empty() => ips.iter().map(IpAddr::is_ipv6).collect(),
            _ => vec![false],
        };
        let each_family = |pick: fn(FamilyDefaults) -> IpNet| {
            families.iter().map(|&ipv6| pick(defaults(ipv6))).collect()
        };
        let api_name = wanted
            .api_name
            .as_ref()
            .map_or(API_NAME, |name| name.as_str());
        let mut name_servers = hosts
            .iter()
            .map(|host| &host.facts.resolver.servers)
            .filter(|servers| !servers.is_empty());
        Self {
            name: wanted
                .name
                .as_ref()
                .map_or(DEFAULT_CLUSTER_NAME, |name| name.as_str())
                .to_owned(),
            pod_cidrs: wanted
                .pod_cidrs
                .clone()
                .unwrap_or_else(|| each_family(|family| family.pods)),
            service_cidrs: wanted
                .service_cidrs
                .clone()
                .unwrap_or_else(|| each_family(|family| family.services)),
            dns_domain: wanted
                .dns_domain
                .as_ref()
                .map_or(DNS_DOMAIN, |name| name.as_str())
                .to_owned(),
            endpoint: wanted.endpoint.clone().unwrap_or(Endpoint {
                host: api_name.to_owned(),
                port: API_PORT,
            }),
            etcd_directory: etcd_directory(wanted),
            ours: true,
            record: Record {
                vip: wanted
                    .endpoint
                    .is_none()
                    .then(|| wanted.vip.unwrap_or(defaults(families[0]).vip)),
                pod_network: wanted.pod_network.unwrap_or(PodNetwork::Default),
                kube_proxy: wanted.kube_proxy.unwrap_or(KubeProxy::Iptables),
                profile: wanted.profile,
                name_servers: name_servers.next().cloned().unwrap_or_default(),
                adopted: false,
                applied: Overlay::default(),
                addons: Vec::new(),
                revision: Record::REVISION,
                encrypted: !has_own_encryption(wanted),
                rotating: false,
                signers: None,
                signers_serial: 0,
            },
        }
    }

    fn of(
        cluster: &ClusterState,
        recorded: Option<&Record>,
        wanted: &Cluster,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let config = &cluster.config;
        let text = |value: &Value, default: &str| {
            value
                .as_str()
                .filter(|text| !text.is_empty())
                .unwrap_or(default)
                .to_owned()
        };
        let ranges = |key: &str| -> Vec<IpNet> {
            text(&config["networking"][key], "")
                .split(',')
                .filter_map(|range| range.trim().parse().ok())
                .collect()
        };
        let endpoint = Endpoint::try_from(cluster.server.clone()).unwrap_or_else(|cause| {
            problems.push(Problem::new(
                Check::Api,
                cause,
                "correct the server in the ConfigMap kube-public/cluster-info",
            ));
            Endpoint {
                host: API_NAME.to_owned(),
                port: API_PORT,
            }
        });
        let has_network =
            cluster.daemon_sets.iter().any(installs_a_network) || ranges("podSubnet").is_empty();
        let mode = cluster
            .kube_proxy
            .as_ref()
            .and_then(|it| serde_json::from_value(it["mode"].clone()).ok());
        let running_proxy = match cluster
            .daemon_sets
            .iter()
            .any(|set| set["metadata"]["name"] == "kube-proxy")
        {
            true => mode.unwrap_or(KubeProxy::Iptables),
            false => KubeProxy::None,
        };
        let record = recorded.cloned().unwrap_or(Record {
            vip: None,
            pod_network: wanted.pod_network.unwrap_or(if has_network {
                PodNetwork::None
            } else {
                PodNetwork::Default
            }),
            kube_proxy: wanted.kube_proxy.unwrap_or(running_proxy),
            profile: wanted.profile,
            name_servers: Vec::new(),
            adopted: false,
            applied: Overlay::default(),
            addons: Vec::new(),
            revision: 0,
            encrypted: false,
            rotating: false,
            signers: None,
            signers_serial: 0,
        });
        Self {
            // In a cluster that another created, the name is only the operator's label for it.
            name: match (&wanted.name, recorded.is_none_or(|record| record.adopted)) {
                (Some(label), true) => label.as_str().to_owned(),
                _ => text(&config["clusterName"], DEFAULT_CLUSTER_NAME),
            },
            pod_cidrs: ranges("podSubnet"),
            service_cidrs: ranges("serviceSubnet"),
            dns_domain: text(&config["networking"]["dnsDomain"], DNS_DOMAIN),
            endpoint,
            etcd_directory: text(&config["etcd"]["local"]["dataDir"], paths::ETCD_DATA).into(),
            ours: recorded.is_some(),
            record,
        }
    }

    /// Settings that are fixed for a cluster's life, and that the inventory gives otherwise.
    fn contradictions(&self, wanted: &Cluster) -> Vec<Problem> {
        fn shown(value: Option<impl Display>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        let ranges = |ranges: &Vec<IpNet>| {
            ranges
                .iter()
                .map(IpNet::to_string)
                .collect::<Vec<_>>()
                .join(",")
        };
        let word = |value: Value| value.as_str().map(str::to_owned);
        let record = &self.record;
        let pairs = [
            ("name", shown(wanted.name.as_ref()), shown(Some(&self.name))),
            (
                "pod-cidr",
                wanted.pod_cidrs.as_ref().map(ranges),
                Some(ranges(&self.pod_cidrs)),
            ),
            (
                "service-cidr",
                wanted.service_cidrs.as_ref().map(ranges),
                Some(ranges(&self.service_cidrs)),
            ),
            (
                "dns-domain",
                shown(wanted.dns_domain.as_ref()),
                shown(Some(&self.dns_domain)),
            ),
            (
                "api-name",
                shown(wanted.api_name.as_ref().filter(|_| record.vip.is_some())),
                shown(Some(&self.endpoint.host)),
            ),
            ("vip", shown(wanted.vip), shown(record.vip)),
            (
                "endpoint",
                shown(wanted.endpoint.as_ref().filter(|_| record.vip.is_none())),
                shown(Some(&self.endpoint)),
            ),
            (
                "pod-network",
                word(json!(wanted.pod_network)),
                word(json!(record.pod_network)),
            ),
            (
                "kube-proxy",
                word(json!(wanted.kube_proxy)),
                word(json!(record.kube_proxy)),
            ),
            (
                "profile",
                word(json!(wanted.profile)),
                word(json!(record.profile)),
            ),
            (
                "etcd.data-dir",
                shown(wanted.etcd.data_dir.as_ref()),
                shown(Some(self.etcd_directory.display())),
            ),
        ];
        let contradiction = |(key, wanted, actual): (&str, Option<String>, Option<String>)| {
            let wanted = wanted.filter(|wanted| Some(wanted) != actual.as_ref())?;
            let cause = format!(
                "the inventory sets {key} to {wanted}, but the cluster has {}",
                actual.as_deref().unwrap_or("none")
            );
            Some(Problem::new(
                Check::FixedSetting,
                cause,
                "this cannot change once a cluster exists: remove the key, or give it the cluster's value",
            ))
        };
        pairs.into_iter().filter_map(contradiction).collect()
    }

    /// Leaves the pod network to an add-on, unless the default one is asked for or in use.
    pub fn give_way_to(
        &mut self,
        addon: &str,
        inventory: &Inventory,
        is_recorded: bool,
    ) -> Option<Problem> {
        let why = match is_recorded {
            _ if !self.has_default_network() => return None,
            true => "the cluster runs the default one, which cannot be replaced under running pods",
            false if inventory.cluster.pod_network.is_some() => {
                "the inventory asks for the default one"
            }
            false => {
                self.record.pod_network = PodNetwork::None;
                return None;
            }
        };
        let remedy = format!(
            "set `enabled = false` under [addon.{addon}], or create the cluster without the default network"
        );
        Some(Problem::new(
            Check::FixedSetting,
            format!("the bundle's add-on {addon} is a pod network, but {why}"),
            remedy,
        ))
    }

    /// Whether kbundle created the cluster, or is about to.
    pub fn is_created(&self) -> bool {
        self.ours && !self.record.adopted
    }

    /// Whether the control planes hold a key for Secrets that kbundle made.
    pub fn has_encryption_key(&self) -> bool {
        self.record.encrypted || (self.is_created() && self.record.profile.is_some())
    }

    /// A balancer that the site has put in front of a cluster whose nodes go on using the VIP.
    pub fn added_endpoint<'c>(&self, wanted: &'c Cluster) -> Option<&'c Endpoint> {
        wanted
            .endpoint
            .as_ref()
            .filter(|_| self.record.vip.is_some())
    }

    /// Whether each family is IPv6, the primary one first.
    pub fn families(&self) -> Vec<bool> {
        self.service_cidrs
            .iter()
            .map(|range| range.addr().is_ipv6())
            .collect()
    }

    pub fn has_default_network(&self) -> bool {
        self.record.pod_network == PodNetwork::Default
    }
}

pub fn has_own_encryption(cluster: &Cluster) -> bool {
    const FLAG: &str = "encryption-provider-config";
    let merged = json!(cluster.merge.cluster);
    let mut merged = merged["apiServer"]["extraArgs"]
        .as_array()
        .into_iter()
        .flatten();
    cluster
        .api_server
        .args
        .keys()
        .any(|flag| flag.as_str() == FLAG)
        || merged.any(|flag| flag["name"] == FLAG)
}

/// Every network add-on runs on each node and writes its CNI configuration there.
pub fn installs_a_network(daemon_set: &Value) -> bool {
    let volumes = daemon_set["spec"]["template"]["spec"]["volumes"].as_array();
    volumes.into_iter().flatten().any(|volume| {
        volume["hostPath"]["path"]
            .as_str()
            .is_some_and(|path| path.contains("/cni"))
    })
}
