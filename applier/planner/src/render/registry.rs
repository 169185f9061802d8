//! Which images a node takes from the site's registry, and how it reaches that.

use std::collections::BTreeSet;

use kbundle_bundles::Image;
use kbundle_manifests::{
    inventory::{Registry, RegistryAddress},
    manifest::ImageName,
};
use kbundle_protocol::{SiteRegistry, paths};
use serde_json::{Value, json};

use crate::model::{DesiredState, Node, RuntimeKind};

/// kbundle configures no runtime but the bundle's, so other hosts are sent their images as usual.
pub fn of<'a>(desired: &DesiredState<'a>, node: &Node) -> Option<&'a Registry> {
    desired
        .inventory
        .registry
        .as_ref()
        .filter(|_| node.runtime.kind == RuntimeKind::Bundled)
}

/// Whether the node takes this image from the site's registry.
/// An image without a tag is asked for by upstream's digest, which the registry may not serve. So is one whose digest an add-on
/// names.
pub fn serves(desired: &DesiredState, node: &Node, image: &Image) -> bool {
    let mut sightings = desired
        .lock
        .addons
        .iter()
        .flat_map(|addon| addon.images.iter().chain(&addon.mentions));
    let is_pinned = |name: &str| {
        image
            .documents()
            .any(|it| name.ends_with(&format!("@{}", it.digest)))
    };
    let is_asked_by_tag = image.tag.is_some() && !sightings.any(|it| is_pinned(&it.image));
    of(desired, node).is_some()
        && (is_asked_by_tag || (image.original_layers && image.index.is_none()))
}

pub fn url(address: &RegistryAddress) -> String {
    format!(
        "{}://{}/v2{}",
        address.scheme, address.authority, address.prefix
    )
}

/// How the node's agent reaches the site's registry.
pub fn access(desired: &DesiredState, node: &Node) -> Option<SiteRegistry> {
    let registry = of(desired, node)?;
    let login = registry.login.as_ref().zip(desired.registry_password);
    Some(SiteRegistry {
        url: url(&registry.address),
        ca: registry.ca.clone(),
        login: login.map(|((user, _), password)| format!("{user}:{}", password.expose()).into()),
    })
}

/// Where below its URL the site's registry would have an image, if it stands in for that image's registry.
pub fn manifest_path(desired: &DesiredState, image: &str) -> Option<String> {
    let name: ImageName = image.parse().ok()?;
    let (upstream, path) = name.repository.split_once('/')?;
    let reference = name.digest.map(|it| it.to_string()).or(name.tag)?;
    upstreams(desired)
        .contains(upstream)
        .then(|| format!("{path}/manifests/{reference}"))
}

/// The CRI plugin's `registry` table.
pub fn settings(desired: &DesiredState, node: &Node) -> Value {
    let mut settings = json!({ "config_path": paths::REGISTRY_HOSTS });
    if let Some((registry, password)) = of(desired, node).zip(desired.registry_password)
        && let Some((username, _)) = &registry.login
    {
        settings["configs"] = json!({&registry.address.authority: {"auth": {"username": username, "password": password}}});
    }
    settings
}

/// The site's registry stands in for each registry that the bundle's images came from.
pub fn upstreams<'a>(desired: &DesiredState<'a>) -> BTreeSet<&'a str> {
    desired
        .lock
        .images
        .iter()
        .filter_map(|image| image.repository.split('/').next())
        .collect()
}
