//! Operators that have the names of their images compiled in.

use kbundle_bundles::{Addon, Sighting};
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

/// What the add-on's operators start. Where this release does not know a tag, the name has none.
pub fn started(addon: &Addon, found: &Found) -> Vec<Sighting> {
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
        all.extend(images.into_iter().map(|image| Sighting {
            image,
            place: place.clone(),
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
    let chart = addon
        .chart
        .as_ref()
        .filter(|it| it.name == "tigera-operator");
    let tag = chart.map(|it| format!("v{}", it.version.trim_start_matches('v')));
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
    let known = POSTGRESQL
        .iter()
        .find(|(_, versions)| versions.contains(&version));
    let tags = [
        ("postgresql", known.map(|it| it.0)),
        ("pgbouncer", known.map(|_| "1.25.1")),
    ];
    tags.map(|(name, tag)| tagged(format!("ghcr.io/cloudnative-pg/{name}"), tag))
        .into()
}

/// A warning if an operator is given a resource, and nothing says which images it starts for that.
pub fn doubt(documents: &[Document], found: &Found) -> Option<String> {
    let is_operator = |it: &&Sighting| {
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

/// What a mention lacks to be an image's whole name.
pub fn missing_part(mention: &str) -> Option<&'static str> {
    let drivers = [
        "/nvidia/driver:",
        "/nvidia-fs:",
        "/gdrdrv:",
        "/vgpu-manager:",
    ];
    if crate::is_bare(mention) {
        Some("complete its name and tag")
    } else {
        drivers
            .iter()
            .any(|it| mention.contains(it))
            .then_some("end its tag with the hosts' OS, as in -ubuntu24.04")
    }
}
