//! The files that `kbundle init` writes: blank ones, or ones made from another installer's inventory.

mod ansible;
mod cluster_name;
mod draft;
mod hosts_text;
mod kubekey;
mod kubespray;
mod sealos;
#[cfg(test)]
mod tests;
mod tree;
mod variable_files;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use draft::Draft;
pub use draft::Reason;
use kbundle_bundles::Platform;
use tree::Tree;

use crate::{Error, Source, inventory::Inventory};

/// The newest release but one: it has had its first fixes, and is supported for longest among those that have.
pub const KUBERNETES: &str = "1.36";

pub struct Starter {
    pub kubernetes: String,
    pub platforms: BTreeSet<Platform>,
    pub inventory: String,
    /// The settings that were not carried over. Their values are never repeated.
    pub left: BTreeMap<Reason, BTreeSet<String>>,
}

impl Starter {
    pub fn for_a_site() -> Self {
        Self::blank(include_str!("site.toml"), "cluster", Platform::Amd64)
    }

    pub fn for_this_machine(platform: Platform) -> Self {
        Self::blank(include_str!("local.toml"), "local", platform)
    }

    fn blank(inventory: &str, stem: &str, platform: Platform) -> Self {
        Self {
            kubernetes: KUBERNETES.to_owned(),
            platforms: [platform].into(),
            inventory: inventory.replace("{name}", &cluster_name::unique(stem)),
            left: BTreeMap::new(),
        }
    }

    /// Reads a Clusterfile, a configuration of KubeKey's, or an inventory of Kubespray's.
    pub fn converted(source: &Source) -> Result<Self, Error> {
        let mut draft = read_any(source)?;
        draft.name_the_cluster();
        let inventory = hosts_text::render(&draft);
        Inventory::parse(&Source::from_bytes(
            Path::new("hosts.toml"),
            inventory.as_bytes(),
        )?)
        .map_err(|error| {
            // The place is in a file that is never written.
            let error = error.to_string();
            let cause = error.lines().next().and_then(|it| it.split_once(": "));
            source.error(0..0, cause.map_or(&*error, |(_, cause)| cause))
        })?;
        let is_amd64 = draft.platforms.is_empty().then_some(Platform::Amd64);
        Ok(Self {
            kubernetes: draft.kubernetes.unwrap_or(KUBERNETES.to_owned()),
            platforms: draft.platforms.into_iter().chain(is_amd64).collect(),
            inventory,
            left: draft.left,
        })
    }

    pub fn manifest(&self) -> String {
        let platforms = toml::Value::from(Vec::from_iter(
            self.platforms.iter().map(Platform::to_string),
        ));
        let kubernetes = toml::Value::from(self.kubernetes.as_str());
        format!(
            r#"# What goes into the bundle. `kbundle build` pins all of it in kbundle.lock.
schema = 1
name = "cluster"
version = "1"
platforms = {platforms}

# Images beyond those of Kubernetes and the add-ons, such as "busybox:1.37".
images = []

[kubernetes]
# For a minor release, the lock pins the newest patch.
version = {kubernetes}

# [[addon]]
# name = "web"
# chart = {{ repository = "https://charts.example.com", name = "web", version = "1.2.3" }}
"#
        )
    }
}

fn read_any(source: &Source) -> Result<Draft, Error> {
    if ansible::is_ini(source.text()) {
        return kubespray::convert(ansible::Inventory::from_ini(source)?, source);
    }
    let documents = Tree::documents(source)?;
    let has = |group: &str| documents.iter().any(|it| it.api_group() == group);
    if has(sealos::GROUP) {
        sealos::convert(documents, source)
    } else if has(kubekey::GROUP) {
        kubekey::convert(documents, source)
    } else {
        kubespray::convert(ansible::Inventory::from_yaml(documents, source)?, source)
    }
}
