//! The node's own registry, and the files that make containerd ask it first and the site's next.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use kbundle_manifests::inventory::Registry;
use kbundle_protocol::{
    HEADER, HostFile, NODE_REGISTRY, Part, PartKind, Run, Secret, edits, paths,
};
use semver::Version;

use super::{registry, site_containerd, unit::Unit};
use crate::model::{
    DesiredState, Node, RuntimeKind, containerd_version, data_dirs::store_directory,
};

const CA: &str = "/etc/kbundle/registry-ca.pem";
/// The directory for each registry that has none of its own.
const ANY_REGISTRY: &str = "_default";
const FILE: &str = "hosts.toml";
const CAPABILITIES: &str = "capabilities = [\"pull\", \"resolve\"]\n";

fn own_host() -> String {
    format!("[host.\"http://{NODE_REGISTRY}\"]\n{CAPABILITIES}")
}

/// Where the node's containerd looks for these files, or why it cannot be made to. It takes the first that has one.
fn roots(node: &Node) -> Result<Vec<PathBuf>, &'static str> {
    let version = node
        .facts()
        .other_containerd
        .as_ref()
        .and_then(containerd_version);
    match (node.runtime.kind, &node.runtime.registry_hosts[..]) {
        (RuntimeKind::Named, _) => Err("kbundle does not configure its runtime"),
        _ if version.is_some_and(|it| it < Version::new(1, 6, 20)) => {
            Err("its containerd is older than 1.6.20")
        }
        (RuntimeKind::Bundled, []) => Err("merge.containerd empties `config_path`"),
        (_, []) => site_containerd::edited(node).map(|_| vec![paths::REGISTRY_HOSTS.into()]),
        (_, roots) => Ok(roots.to_vec()),
    }
}

/// Why a pod on this node cannot pull the bundle's images from it.
pub fn obstacle(node: &Node) -> Option<&'static str> {
    roots(node).err()
}

/// The files that are kbundle's own, by path.
fn own_files(desired: &DesiredState, node: &Node, roots: &[PathBuf]) -> BTreeMap<PathBuf, String> {
    let (receipt, site, alone) = (
        &node.facts().receipt,
        registry::of(desired, node),
        format!("{HEADER}{}", own_host()),
    );
    let Some(root) = roots.last() else {
        return BTreeMap::new();
    };
    let path = |name: &str| root.join(name).join(FILE);
    let sites = sites_files(desired, node, roots);
    // Without its file, a directory would send containerd past the node's registry.
    let former = receipt
        .paths
        .keys()
        .filter(|it| is_a_registrys(it, roots) && !receipt.files.contains(*it));
    let mut files = BTreeMap::from_iter(former.map(|it| (it.clone(), alone.clone())));
    if roots
        .iter()
        .all(|root| !sites.contains_key(&root.join(ANY_REGISTRY).join(FILE)))
    {
        files.insert(path(ANY_REGISTRY), alone);
    }
    if let Some(site) = site {
        let own_name = Some(path(&site.address.authority)).filter(|it| !sites.contains_key(it));
        files.extend(
            own_name.map(|path| (path, format!("{HEADER}{}\n{}", server(site), own_host()))),
        );
        files.extend(
            registry::upstreams(desired)
                .into_iter()
                .map(|name| (path(name), standing_in(site, name))),
        );
    }
    files.retain(|path, _| !is_bundled(desired, node, path));
    files
}

/// The service, and kbundle's own files.
pub fn part(desired: &DesiredState, node: &Node) -> Option<Part> {
    let files = own_files(desired, node, &roots(node).ok()?)
        .into_iter()
        .map(|(path, text)| HostFile::public(path, text));
    let ca = registry::of(desired, node)
        .and_then(|site| site.ca.clone())
        .map_or(HostFile::absent(CA), |pem| HostFile::public(CA, pem));
    let store = store_directory(node.config())
        .to_string_lossy()
        .into_owned();
    let unit = Unit {
        name: "kbundle-registry.service",
        description: "kbundle: serve the bundle's images to containerd",
        order: &["Before=kubelet.service"],
        command: vec![paths::AGENT.to_owned(), "registry".to_owned(), store],
        variables: &[],
        settings: &["Type=notify", "Restart=always", "RestartSec=1"],
        run: Run::Always,
    };
    Some(unit.with_files(PartKind::Registry, files.chain([ca]).collect()))
}

/// The site's files that kbundle does not replace, each with the node's registry first if it can have that.
fn edits_of(desired: &DesiredState, node: &Node) -> BTreeMap<PathBuf, Option<String>> {
    let roots = roots(node).unwrap_or_default();
    let own = own_files(desired, node, &roots);
    let sites = sites_files(desired, node, &roots)
        .into_iter()
        .filter(|(path, _)| !own.contains_key(path));
    sites
        .map(|(path, text)| (path, text.and_then(with_own_host)))
        .collect()
}

pub fn sites_part(desired: &DesiredState, node: &Node) -> Option<Part> {
    let edited = edits_of(desired, node)
        .into_iter()
        .filter_map(|(path, text)| Some(HostFile::edited(path, text?)));
    let files = Vec::from_iter(edited);
    (!files.is_empty()).then_some(Part {
        kind: PartKind::RegistryHosts,
        files,
        service: None,
    })
}

/// Whether setting up this part changes how a containerd pulls that the site has configured.
pub fn needs_consent(node: &Node, kind: PartKind) -> bool {
    match kind {
        PartKind::Registry => {
            node.runtime.is_the_sites() && !node.facts().receipt.parts.contains_key(&kind)
        }
        kind => matches!(kind, PartKind::RegistryHosts | PartKind::RegistryPath),
    }
}

/// The files for the bundle's registries in which the node's own cannot be put first.
pub fn bypassing(desired: &DesiredState, node: &Node) -> Vec<PathBuf> {
    let is_used = |path: &Path| {
        registry::upstreams(desired)
            .into_iter()
            .chain([ANY_REGISTRY])
            .any(|name| path.ends_with(Path::new(name).join(FILE)))
    };
    let left = edits_of(desired, node)
        .into_iter()
        .filter(|(path, text)| text.is_none() && is_used(path));
    left.map(|(path, _)| path).collect()
}

fn is_a_registrys(path: &Path, roots: &[PathBuf]) -> bool {
    path.ends_with(FILE)
        && roots
            .iter()
            .any(|root| path.ancestors().nth(2) == Some(root))
}

/// Those that the host has or the bundle brings, with the text of each that may be edited.
fn sites_files<'a>(
    desired: &DesiredState,
    node: &Node<'a>,
    roots: &[PathBuf],
) -> BTreeMap<PathBuf, Option<&'a str>> {
    let found = node
        .facts()
        .registry_hosts
        .iter()
        .map(|(own, text)| (own.join(FILE), text.as_ref().map(Secret::expose)));
    let bundled = desired
        .lock
        .files
        .iter()
        .map(|it| PathBuf::from(&it.to))
        .filter(|it| is_bundled(desired, node, it));
    found
        .chain(bundled.map(|path| (path, None)))
        .filter(|(path, _)| is_a_registrys(path, roots))
        .collect()
}

fn is_bundled(desired: &DesiredState, node: &Node, path: &Path) -> bool {
    let mut files = desired.lock.files.iter();
    files.any(|it| Path::new(&it.to) == path && it.only.includes(node.config().role_and_groups()))
}

fn ca_line(site: &Registry) -> String {
    site.ca
        .as_ref()
        .map(|_| format!("ca = \"{CA}\"\n"))
        .unwrap_or_default()
}

/// The site's registry under its own name.
fn server(site: &Registry) -> String {
    format!(
        "server = \"{}://{}\"\n{}",
        site.address.scheme,
        site.address.authority,
        ca_line(site)
    )
}

/// The site's registry in place of another. Naming it as the server too keeps containerd from falling back on the internet.
fn standing_in(site: &Registry, upstream: &str) -> String {
    let (url, options) = (
        registry::url(&site.address),
        format!("{CAPABILITIES}override_path = true\n{}", ca_line(site)),
    );
    let server = match upstream == site.address.authority {
        true => server(site),
        false => format!("server = \"{url}\"\n{options}"),
    };
    format!(
        "{HEADER}{server}\n{}\n[host.\"{url}\"]\n{options}",
        own_host()
    )
}

/// A file of the site's with the node's registry before its other hosts. `None` if that would change anything else.
fn with_own_host(text: &str) -> Option<String> {
    let original = edits::undone(text);
    let mut lines = Vec::from_iter(original.lines().map(|line| format!("{line}\n")));
    let first_table = lines
        .iter()
        .position(|line| line.trim_start().starts_with('[') && line.trim() != "[host]");
    lines.insert(
        first_table.unwrap_or(lines.len()),
        edits::added(&own_host()),
    );
    let mut wanted: toml::Table = original.parse().ok()?;
    let hosts = wanted
        .entry("host")
        .or_insert(toml::Table::new().into())
        .as_table_mut()?;
    hosts.extend(
        own_host()
            .parse::<toml::Table>()
            .ok()?
            .remove("host")?
            .as_table()?
            .clone(),
    );
    Some(lines.concat()).filter(|text| text.parse().ok() == Some(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_registry_goes_before_the_sites_hosts_and_comes_out_again() {
        let theirs = "server = 'https://a'\n\n[host.'https://b']\nskip_verify = true\n";
        let edited = with_own_host(theirs).unwrap();
        assert!(
            edited.find("127.0.0.1").unwrap() < edited.find("https://b").unwrap(),
            "{edited}"
        );
        assert_eq!(with_own_host(&edited).unwrap(), edited);
        assert_eq!(edits::undone(&edited), theirs);
        assert_eq!(with_own_host("host = { 'https://b' = {} }\n"), None);
    }
}
