//! The cluster's facts, which values and manifests name as `${kbundle.NAME}`.

use anyhow::{Result, bail};

const OPENING: &str = "${kbundle.";

/// Each is an address, a number or a DNS name, so none can break out of its place in YAML.
#[derive(Debug, Clone)]
pub struct ClusterFacts {
    pub cluster_name: String,
    /// The primary family's first, as with the Services'.
    pub pod_cidrs: Vec<String>,
    pub service_cidrs: Vec<String>,
    pub dns_domain: String,
    pub api_host: String,
    pub api_port: u16,
}

impl ClusterFacts {
    /// For a build, which knows no cluster.
    pub fn sample() -> Self {
        Self {
            cluster_name: "kubernetes".into(),
            pod_cidrs: vec!["10.244.0.0/16".into(), "fd00:10:244::/56".into()],
            service_cidrs: vec!["10.96.0.0/16".into()],
            dns_domain: "cluster.local".into(),
            api_host: "apiserver.cluster.local".into(),
            api_port: 6443,
        }
    }

    pub fn by_name(&self) -> [(&'static str, String); 10] {
        let first = |ranges: &[String]| ranges.first().cloned().unwrap_or_default();
        let pods_of = |ipv6| {
            self.pod_cidrs
                .iter()
                .find(|it| it.contains(':') == ipv6)
                .cloned()
                .unwrap_or_default()
        };
        let service_network = first(&self.service_cidrs)
            .chars()
            .take_while(|&c| c != '/')
            .collect();
        let endpoint = match self.api_host.contains(':') {
            true => format!("[{}]:{}", self.api_host, self.api_port),
            false => format!("{}:{}", self.api_host, self.api_port),
        };
        [
            ("api-endpoint", endpoint),
            ("api-host", self.api_host.clone()),
            ("api-port", self.api_port.to_string()),
            ("cluster-name", self.cluster_name.clone()),
            ("dns-domain", self.dns_domain.clone()),
            ("pod-cidr", first(&self.pod_cidrs)),
            ("pod-cidr-v4", pods_of(false)),
            ("pod-cidr-v6", pods_of(true)),
            ("service-cidr", first(&self.service_cidrs)),
            ("service-network", service_network),
        ]
    }

    /// Those that go into an add-on's fingerprint. Clusters store that, so any other list would upgrade every add-on.
    pub fn fingerprinted(&self) -> Vec<(&'static str, String)> {
        // It follows from `service-cidr`.
        self.by_name()
            .into_iter()
            .filter(|(name, _)| *name != "service-network")
            .collect()
    }

    pub fn fill(&self, text: &str) -> Result<String> {
        let (facts, mut pieces) = (self.by_name(), text.split(OPENING));
        let mut filled = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let found = facts.iter().find_map(|(name, value)| {
                Some((value, piece.strip_prefix(name)?.strip_prefix('}')?))
            });
            let Some((value, rest)) = found else {
                let name: String = piece
                    .chars()
                    .take_while(|c| c.is_ascii_alphanumeric() || "-_".contains(*c))
                    .collect();
                bail!(
                    "{OPENING}{name}}} is not one of the cluster's facts, which are: {}",
                    facts.map(|(name, _)| name).join(", ")
                );
            };
            filled.extend([value, rest]);
        }
        Ok(filled)
    }
}
