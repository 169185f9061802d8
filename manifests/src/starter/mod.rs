//! The files that `kbundle init` writes: blank ones, or ones made from another installer's inventory.

mod ansible;
mod audit;
mod cluster_name;
mod draft;
mod hosts_text;
mod kubekey;
mod kubespray;
mod patterns;
mod reason;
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
use kbundle_bundles::Platform;
pub use reason::Reason;
use tree::Tree;

use crate::{Error, Source, inventory::Inventory, yaml::Budget};

/// The newest release but one: it has had its first fixes, and is supported for longest among those that have.
pub const KUBERNETES: &str = "1.36";

pub struct Starter {
    pub kubernetes: String,
    pub platforms: BTreeSet<Platform>,
    pub inventory: String,
    /// The name and text of each file that the inventory refers to.
    pub files: Vec<(&'static str, String)>,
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
            files: Vec::new(),
            left: BTreeMap::new(),
        }
    }

    /// Reads a Clusterfile, a configuration of KubeKey's, or an inventory of Kubespray's.
    pub fn converted(source: &Source) -> Result<Self, Error> {
        let mut draft = read_any(source)?;
        draft.name_the_cluster();
        Inventory::parse(&Source::from_bytes(
            Path::new("hosts.toml"),
            hosts_text::render(&draft).as_bytes(),
        )?)
        // The place is in a file that is never written.
        .map_err(|error| source.error(0..0, error.message))?;
        // Only now, because the reader would look for this file.
        let files = Vec::from_iter(draft.audit_policy.take().map(|it| (audit::POLICY_FILE, it)));
        if !files.is_empty() {
            draft
                .cluster
                .insert("api-server.files", audit::mounted_files());
        }
        if draft.kubernetes.is_none() {
            let none = || ["none was found".to_owned()].into();
            draft.left.entry(Reason::Version).or_insert_with(none);
        }
        let inventory = hosts_text::render(&draft);
        let is_amd64 = draft.platforms.is_empty().then_some(Platform::Amd64);
        Ok(Self {
            kubernetes: draft.kubernetes.unwrap_or(KUBERNETES.to_owned()),
            platforms: draft.platforms.into_iter().chain(is_amd64).collect(),
            inventory,
            files,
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
    source.check_size()?;
    if ansible::is_ini(source) {
        return kubespray::convert(ansible::Inventory::from_ini(source)?, source);
    }
    let documents = Tree::documents(source, &mut Budget::default())?;
    let has = |group: &str| documents.iter().any(|it| it.api_group() == group);
    if has(sealos::GROUP) {
        sealos::convert(documents, source)
    } else if has(kubekey::GROUP) {
        kubekey::convert(documents, source)
    } else {
        kubespray::convert(ansible::Inventory::from_yaml(documents, source)?, source)
    }
}
