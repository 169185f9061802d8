//! Operators that have the names of their images compiled in.

use kbundle_bundles::{Addon, ImageReference};
use kbundle_manifests::manifest::ImageName;
use semver::Version;

use crate::{Document, Found, names_image};

/// CloudNativePG's default tag of PostgreSQL, for each of its versions.
const POSTGRESQL: [(&str, &[&str]); 3] = [
    (
        "18.1-system-trixie",
        &["1.27.2", "1.27.3", "1.28.0", "1.28.1"],
    ),
    (
        "18.3-system-trixie",
        &["1.27.4", "1.28.2", "1.28.3", "1.29.0", "1.29.1"],
    ),
    ("18.4-system-trixie", &["1.28.4", "1.29.2", "1.30.0"]),
];

/// The version of Calico that each version of its operator starts.
const CALICO: [(&str, &[&str]); 18] = [
    ("v3.30.0", &["1.38.0"]),
    ("v3.30.1", &["1.38.1", "1.38.2"]),
    (
        "v3.30.2",
        &[
            "1.38.3", "1.38.4", "1.38.5", "1.39.0", "1.39.1", "1.39.2", "1.39.3",
        ],
    ),
    ("v3.30.3", &["1.38.6"]),
    ("v3.30.4", &["1.38.7", "1.38.8"]),
    ("v3.30.5", &["1.38.9", "1.38.10"]),
    ("v3.30.6", &["1.38.11", "1.38.12"]),
    ("v3.30.7", &["1.38.13", "1.38.14", "1.38.15", "1.38.16"]),
    ("v3.31.0", &["1.40.0"]),
    ("v3.31.1", &["1.40.1"]),
    ("v3.31.2", &["1.40.2"]),
    (
        "v3.31.3",
        &["1.40.3", "1.40.4", "1.40.5", "1.40.6", "1.41.1"],
    ),
    ("v3.31.4", &["1.40.7"]),
    (
        "v3.31.5",
        &["1.40.8", "1.40.9", "1.40.10", "1.40.11", "1.40.12"],
    ),
    ("v3.31.6", &["1.40.13", "1.40.14"]),
    ("v3.31.7", &["1.40.15"]),
    ("v3.32.0", &["1.42.0", "1.42.1", "1.42.2", "1.43.0"]),
    ("v3.32.1", &["1.42.3", "1.42.4"]),
];

/// By the end of an operator's repository, what it starts only for a resource that its usual installation lacks.
const ON_REQUEST: [(&str, &str); 5] = [
    (
        "/cephcsi/ceph-csi-operator",
        "csi-snapshot-metadata for a SnapshotMetadataService",
    ),
    (
        "/nvidia/gpu-operator",
        "dra-driver-nvidia-gpu for a GPUCluster",
    ),
    (
        "/prometheus-operator/prometheus-operator",
        "its own default versions for a Prometheus or an Alertmanager that names no image",
    ),
    (
        "/rook/ceph",
        "cosi and objectstorage-sidecar for a CephCOSIDriver",
    ),
    (
        "/tigera/operator",
        "Envoy's for a GatewayAPI, Istio's for an Istio, and guardian for a ManagementClusterConnection",
    ),
];

/// A warning for each operator that has further images compiled in, which most sites never use.
pub fn on_request(found: &Found) -> Vec<String> {
    let warning = |sighting: &ImageReference| {
        let repository = sighting.image.parse::<ImageName>().ok()?.repository;
        let (_, images) = ON_REQUEST
            .iter()
            .find(|(end, _)| repository.ends_with(end))?;
        Some(format!(
            "{repository} starts further images on request: {images}. Add those that you will use to `images`"
        ))
    };
    found.images.iter().filter_map(warning).collect()
}

/// What the add-on's operators start. Where this release does not know a tag, the name has none.
pub fn started(addon: &Addon, found: &Found) -> Vec<ImageReference> {
    let mut all = Vec::new();
    for operator in found
        .images
        .iter()
        .filter_map(|it| it.image.parse::<ImageName>().ok())
    {
        let (repository, tag) = (
            &operator.repository,
            operator.tag.as_deref().unwrap_or_default(),
        );
        let images = if repository.ends_with("/tigera/operator") {
            calico(tag, addon)
        } else if repository.ends_with("/cloudnative-pg/cloudnative-pg") {
            cloudnative_pg(tag)
        } else {
            continue;
        };
        let place = format!("compiled into {repository}");
        all.extend(images.into_iter().map(|image| ImageReference {
            image,
            place: place.clone(),
            os_suffix: false,
        }));
    }
    all.retain(|it| {
        !addon
            .excluded
            .iter()
            .any(|entry| names_image(entry, &it.image))
    });
    all
}

fn tag_for(table: &[(&'static str, &[&str])], operator: &str) -> Option<&'static str> {
    table
        .iter()
        .find_map(|(tag, versions)| versions.contains(&operator).then_some(*tag))
}

fn tagged(repository: String, tag: Option<&str>) -> String {
    tag.map_or(repository.clone(), |tag| format!("{repository}:{tag}"))
}

/// Its images have Calico's version, which is the chart's and not the operator's.
fn calico(operator: &str, addon: &Addon) -> Vec<String> {
    let version = Version::parse(operator.trim_start_matches('v')).ok();
    // Later ones have another set of images.
    let Some(version) = version.filter(|it| *it < Version::new(1, 44, 0)) else {
        return vec!["quay.io/calico".to_owned()];
    };
    let registry = if version < Version::new(1, 38, 7) {
        "docker.io"
    } else {
        "quay.io"
    };
    // Values could have chosen another operator than the chart's.
    let chart = addon
        .chart
        .as_ref()
        .filter(|it| it.name == "tigera-operator" && addon.values.is_empty());
    let tag = tag_for(&CALICO, &version.to_string())
        .map(str::to_owned)
        .or(chart.map(|it| format!("v{}", it.version.trim_start_matches('v'))));
    let always =
        "apiserver cni csi kube-controllers node node-driver-registrar pod2daemon-flexvol typha";
    let later = [(38, "goldmane whisker whisker-backend"), (42, "webhooks")];
    let lists = [(0, always)]
        .into_iter()
        .chain(later)
        .filter(|&(since, _)| since <= version.minor);
    let names = lists.flat_map(|(_, names)| names.split(' '));
    names
        .map(|name| tagged(format!("{registry}/calico/{name}"), tag.as_deref()))
        .collect()
}

fn cloudnative_pg(operator: &str) -> Vec<String> {
    let version = operator.split('-').next().unwrap_or_default();
    let known = tag_for(&POSTGRESQL, version);
    let tags = [
        ("postgresql", known),
        ("pgbouncer", known.map(|_| "1.25.1")),
    ];
    tags.map(|(name, tag)| tagged(format!("ghcr.io/cloudnative-pg/{name}"), tag))
        .into()
}

/// A warning if an operator is given a resource, and nothing says which images it starts for that.
pub fn doubt(documents: &[Document], found: &Found) -> Option<String> {
    let is_operator = |it: &&ImageReference| {
        it.image
            .rsplit('/')
            .next()
            .is_some_and(|last| last.contains("operator"))
    };
    let operator = found
        .images
        .iter()
        .find(is_operator)
        .filter(|_| found.mentions.is_empty())?;
    let mut names = documents.iter().flat_map(Document::names);
    let resource = names.find(|it| it.group.contains('.') && !it.group.ends_with(".k8s.io"))?;
    Some(format!(
        "{} may start images for {} that it does not name; add those to `images`",
        operator.image,
        kbundle_bundles::printable(&resource.to_string())
    ))
}

/// A stand-in for what a mention lacks to be an image's whole name, and advice on it.
pub fn missing_part(mention: &ImageReference) -> Option<(&'static str, &'static str)> {
    let drivers = [
        "/nvidia/driver:",
        "/nvidia-fs:",
        "/gdrdrv:",
        "/vgpu-manager:",
    ];
    if crate::is_bare(&mention.image) {
        return Some((":<tag>", "; complete its name and tag"));
    }
    let is_driver = mention.os_suffix && drivers.iter().any(|it| mention.image.contains(it));
    is_driver.then_some(("-<os>", "; give the hosts' OS, as in ubuntu24.04"))
}
