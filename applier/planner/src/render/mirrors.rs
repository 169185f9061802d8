//! The node's own registry, and the files that make containerd ask it first and the site's next.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use kbundle_manifests::inventory::Registry;
use kbundle_protocol::{
    Content, Difference, Drift, HEADER, HostFile, NODE_REGISTRY, Part, PartKind, Run, edits, paths,
};

use super::{registry, site_containerd, unit::Unit};
use crate::model::{DesiredState, Node, RuntimeKind, data_dirs::store_directory};

const CA: &str = "/etc/kbundle/registry-ca.pem";
/// The directory for each registry that has none of its own.
const ANY_REGISTRY: &str = "_default";
const FILE: &str = "hosts.toml";
const CAPABILITIES: &str = "capabilities = [\"pull\", \"resolve\"]\n";

fn own_host() -> String {
    format!("[host.\"http://{NODE_REGISTRY}\"]\n{CAPABILITIES}")
}

/// Where the node's containerd looks for these files, or why it cannot be made to.
fn directory(node: &Node) -> Result<PathBuf, &'static str> {
    match (node.runtime.kind, &node.runtime.registry_hosts) {
        (RuntimeKind::Named, _) => Err("kbundle does not configure its runtime"),
        (_, Some(directory)) => Ok(directory.clone()),
        (RuntimeKind::Bundled, None) => Err("merge.containerd empties `config_path`"),
        (_, None) => site_containerd::edited(node).map(|_| paths::REGISTRY_HOSTS.into()),
    }
}

/// Why a pod on this node cannot pull the bundle's images from it.
pub fn obstacle(node: &Node) -> Option<&'static str> {
    directory(node).err()
}

pub fn part(desired: &DesiredState, node: &Node) -> Option<Part> {
    let (directory, site) = (directory(node).ok()?, registry::of(desired, node));
    let mut wanted = BTreeMap::from_iter(
        registry::upstreams(desired)
            .into_iter()
            .map(|name| (name, site.map(|site| standing_in(site, name)))),
    );
    if let Some(site) = site {
        let own_name = format!("{HEADER}{}\n{}", server(site), own_host());
        wanted
            .entry(&site.address.authority)
            .or_insert(Some(own_name));
    }
    let any = Some(format!("{HEADER}{}", own_host())).filter(|_| {
        !node
            .facts()
            .registry_hosts
            .get(&directory.join(ANY_REGISTRY))
            .is_some_and(Option::is_some)
    });
    wanted.insert(ANY_REGISTRY, any);

    let mut files = BTreeMap::new();
    for (name, text) in wanted {
        let path = directory.join(name).join(FILE);
        files.insert(
            path.clone(),
            text.map_or(HostFile::absent(&path), |text| {
                HostFile::public(&path, text)
            }),
        );
    }
    for (path, text) in sites_files(node, &directory) {
        let is_replaced = files
            .get(&path)
            .is_some_and(|file| *file != HostFile::absent(&path));
        if let Some(text) = text
            .and_then(with_own_host)
            .filter(|_| !is_replaced && !is_bundled(desired, node, &path))
        {
            files.insert(path.clone(), HostFile::edited(path, text));
        }
    }
    files.retain(|path, file| *file != HostFile::absent(path) || !is_bundled(desired, node, path));
    if is_bundled(desired, node, &directory.join(ANY_REGISTRY).join(FILE)) {
        files.remove(&directory.join(ANY_REGISTRY).join(FILE));
    }
    let ca = site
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
    Some(unit.with_files(
        PartKind::Registry,
        files.into_values().chain([ca]).collect(),
    ))
}

/// Whether mending one of the registry's two parts changes how a containerd pulls that the site has configured.
pub fn needs_consent(node: &Node, part: &Part, drift: &Drift) -> bool {
    let is_edited = |file: &HostFile| {
        matches!(file.content, Content::Edited(_))
            && drift
                .differences
                .contains(&Difference::Change(file.path.clone()))
    };
    let is_first = !node.facts().receipt.parts.contains_key(&PartKind::Registry);
    part.kind == PartKind::RegistryPath
        || part.files.iter().any(is_edited)
        || (is_first && node.runtime.is_the_sites())
}

/// The files for registries in which the node's own cannot be put first.
pub fn bypassing(desired: &DesiredState, node: &Node) -> Vec<PathBuf> {
    let (Ok(directory), Some(part)) = (directory(node), part(desired, node)) else {
        return Vec::new();
    };
    let bundled = desired
        .lock
        .files
        .iter()
        .map(|file| PathBuf::from(&file.to));
    let bundled = bundled.filter(|path| {
        path.starts_with(&directory) && path.ends_with(FILE) && is_bundled(desired, node, path)
    });
    let is_written = |path: &PathBuf| {
        part.files
            .iter()
            .any(|it| it.path == *path && *it != HostFile::absent(path))
    };
    let is_used = |path: &PathBuf| {
        let mut names = registry::upstreams(desired)
            .into_iter()
            .chain([ANY_REGISTRY]);
        names.any(|name| *path == directory.join(name).join(FILE))
    };
    // kbundle's own file leaves its directory behind.
    let is_leftover = |path: &PathBuf| {
        path.parent()
            .is_some_and(|it| node.facts().receipt.paths.contains_key(it))
    };
    let sites = sites_files(node, &directory)
        .map(|(path, _)| path)
        .filter(|it| !is_leftover(it));
    sites
        .chain(bundled)
        .filter(|path| is_used(path) && !is_written(path))
        .collect()
}

fn sites_files<'a>(
    node: &Node<'a>,
    directory: &Path,
) -> impl Iterator<Item = (PathBuf, Option<&'a str>)> {
    let found = node
        .facts()
        .registry_hosts
        .iter()
        .filter(move |(own, _)| own.parent() == Some(directory));
    found.map(|(own, text)| (own.join(FILE), text.as_ref().map(|it| it.expose())))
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
