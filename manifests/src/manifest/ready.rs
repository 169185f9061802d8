//! The add-ons that take one line: `ready = "metallb"`.

use kbundle_bundles::Addon;

use super::addon::{AddonRequest, ChartRequest};

/// Locks name these and pin their digests, so none may ever change. New values get the next number.
const VALUES: [(&str, &str); 7] = [
    (
        "ready:cert-manager-1",
        include_str!("../../ready/values/cert-manager-1.yaml"),
    ),
    (
        "ready:cilium-1",
        include_str!("../../ready/values/cilium-1.yaml"),
    ),
    (
        "ready:flannel-1",
        include_str!("../../ready/values/flannel-1.yaml"),
    ),
    (
        "ready:flannel-2",
        include_str!("../../ready/values/flannel-2.yaml"),
    ),
    (
        "ready:local-path-1",
        include_str!("../../ready/values/local-path-1.yaml"),
    ),
    (
        "ready:metrics-server-1",
        include_str!("../../ready/values/metrics-server-1.yaml"),
    ),
    (
        "ready:traefik-1",
        include_str!("../../ready/values/traefik-1.yaml"),
    ),
];

#[derive(Debug)]
pub struct Ready {
    pub name: &'static str,
    pub(super) namespace: &'static str,
    origin: Origin,
    version: &'static str,
    pub(super) is_pod_network: bool,
    pub(super) enforces_policy: bool,
}

#[derive(Debug)]
enum Origin {
    /// A repository, and the chart's name there.
    Chart(&'static str, &'static str),
    /// What comes before and after the version in the URL.
    Manifests(&'static str, &'static str),
}

impl Ready {
    const fn new(
        name: &'static str,
        namespace: &'static str,
        version: &'static str,
        origin: Origin,
    ) -> Self {
        Self {
            name,
            namespace,
            origin,
            version,
            is_pod_network: false,
            enforces_policy: false,
        }
    }

    const fn pod_network(self) -> Self {
        Self {
            is_pod_network: true,
            ..self
        }
    }

    const fn network_policy(self) -> Self {
        Self {
            enforces_policy: true,
            ..self
        }
    }
}

#[rustfmt::skip]
static ALL: [Ready; 9] = [
    // This form names its images, and takes the pod range from kubeadm's configuration.
    Ready::new("calico", "kube-system", "3.32.1",
        Origin::Manifests("https://raw.githubusercontent.com/projectcalico/calico/v", "/manifests/calico.yaml")).pod_network().network_policy(),
    Ready::new("cert-manager", "cert-manager", "v1.21.1", Origin::Chart("https://charts.jetstack.io", "cert-manager")),
    Ready::new("cilium", "kube-system", "1.20.0", Origin::Chart("https://helm.cilium.io", "cilium")).pod_network().network_policy(),
    Ready::new("flannel", "kube-flannel", "v0.28.9", Origin::Chart("https://flannel-io.github.io/flannel", "flannel")).pod_network(),
    Ready::new("kube-network-policies", "kube-system", "1.1.1",
        Origin::Manifests("https://raw.githubusercontent.com/kubernetes-sigs/kube-network-policies/v", "/install.yaml")).network_policy(),
    Ready::new("local-path", "local-path-storage", "0.0.37",
        Origin::Chart("oci://ghcr.io/rancher/local-path-provisioner/charts", "local-path-provisioner")),
    Ready::new("metallb", "metallb-system", "0.16.1", Origin::Chart("https://metallb.github.io/metallb", "metallb")),
    Ready::new("metrics-server", "kube-system", "3.13.1", Origin::Chart("https://kubernetes-sigs.github.io/metrics-server", "metrics-server")),
    Ready::new("traefik", "traefik", "41.3.0", Origin::Chart("https://traefik.github.io/charts", "traefik")),
];

/// The text of a source that starts with `ready:`.
pub fn ready_values(source: &str) -> Option<&'static str> {
    VALUES
        .into_iter()
        .find_map(|(name, text)| (name == source).then_some(text))
}

/// What a manifest says of a ready add-on.
#[derive(Debug, Clone)]
pub struct ReadyRequest {
    pub(super) addon: &'static Ready,
    pub(super) version: Option<String>,
}

impl Ready {
    pub(super) fn named(name: &str) -> Result<&'static Self, String> {
        let names = || Vec::from_iter(ALL.iter().map(|it| it.name)).join(", ");
        ALL.iter()
            .find(|it| it.name == name)
            .ok_or_else(|| format!("the ready add-ons are {}", names()))
    }

    fn version_in<'a>(&self, locked: &'a Addon) -> Option<&'a str> {
        match self.origin {
            Origin::Chart(repository, name) => {
                let chart = locked.chart.as_ref()?;
                (chart.repository.as_deref() == Some(repository) && chart.name == name)
                    .then_some(&*chart.version)
            }
            Origin::Manifests(before, after) => locked
                .manifests
                .first()?
                .source
                .strip_prefix(before)?
                .strip_suffix(after),
        }
    }

    fn has_values(&self, source: &str) -> bool {
        let name = source
            .strip_prefix("ready:")
            .and_then(|it| it.rsplit_once('-'));
        name.is_some_and(|(name, _)| name == self.name)
    }
}

impl AddonRequest {
    /// With a ready add-on's sources filled in. What is `locked` outranks this release's choices.
    pub fn completed(&self, locked: Option<&Addon>) -> Self {
        let mut request = self.clone();
        let Some(ReadyRequest { addon, version }) = &self.ready else {
            return request;
        };
        let pinned = locked.and_then(|it| addon.version_in(it));
        let version = version.as_deref().or(pinned).unwrap_or(addon.version);
        match addon.origin {
            Origin::Chart(repository, name) => {
                // A registry's tags are exact.
                let version = if repository.starts_with("oci:") {
                    version.trim_start_matches('v')
                } else {
                    version
                };
                request.chart = Some(ChartRequest::Named {
                    repository: repository.to_owned(),
                    name: name.to_owned(),
                    version: Some(version.to_owned()),
                })
            }
            Origin::Manifests(before, after) => {
                request.manifests = vec![format!(
                    "{before}{}{after}",
                    version.trim_start_matches('v')
                )]
            }
        }
        let locked_values = locked
            .into_iter()
            .flat_map(|it| &it.values)
            .map(|pin| &*pin.source);
        let newest_first = VALUES.into_iter().rev().map(|(source, _)| source);
        let values = locked_values
            .chain(newest_first)
            .find(|it| addon.has_values(it));
        request.values.splice(..0, values.map(str::to_owned));
        request
    }
}

#[cfg(test)]
mod tests {
    use kbundle_bundles::Digest;

    use super::*;

    #[test]
    fn released_values_stay_as_they_are() {
        let digests = VALUES.map(|(_, text)| Digest::of(text).short());
        assert_eq!(
            digests,
            [
                "b878275258eb",
                "e733d0899759",
                "ebd85ee56772",
                "4cf880a69d8c",
                "7ee16b451fe8",
                "d15defb7e8dd",
                "e379a57b2fd7"
            ]
        );
    }

    /// A lock does not hold these, and is stale if they change.
    #[test]
    fn released_add_ons_stay_as_they_are() {
        let line = |it: &Ready| {
            let (Origin::Chart(one, other) | Origin::Manifests(one, other)) = it.origin;
            let has_values = VALUES.iter().any(|(source, _)| it.has_values(source));
            let flags = [it.is_pod_network, it.enforces_policy, has_values].map(u8::from);
            Digest::of(format!(
                "{} {} {one} {other} {flags:?}",
                it.name, it.namespace
            ))
            .short()
        };
        assert_eq!(
            ALL.each_ref().map(line).join(" "),
            "9b7f9ea8cbb3 d7a17318c907 7e8b45d7f5ea 4cfa3f39fba5 539b163366cb ebdb4a9057e0 0a2c013e19fa 689e83465d35 db2b951f7f42"
        );
    }
}
