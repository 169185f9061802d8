//! What a node gets besides programs and images.

use std::collections::BTreeMap;

use kbundle_bundles::{Artifact, Audience, Blob, Digest, PackageSet, SiteHook, When};
use kbundle_protocol::{NamedPackage, Packages, StoredFile};

use crate::model::{DesiredState, Node, data_dirs::store_directory};

/// The packages that provide the commands which a node needs.
const PROVIDERS: [(&str, &[&str]); 6] = [
    ("conntrack", &["conntrack", "conntrack-tools"]),
    ("ip", &["iproute", "iproute2"]),
    (
        "ip6tables",
        &["iptables", "iptables-legacy", "iptables-nft"],
    ),
    ("iptables", &["iptables", "iptables-legacy", "iptables-nft"]),
    ("nft", &["nftables"]),
    ("useradd", &["passwd", "shadow-utils"]),
];

#[derive(Debug, Clone, Default)]
pub struct Extras {
    pub packages: Option<Packages>,
    pub files: Vec<StoredFile>,
    pub hooks: Vec<SiteHook>,
    /// Charts, values and manifests, on a control plane.
    addons: Vec<Blob>,
}

impl Extras {
    pub fn of(desired: &DesiredState, node: &Node) -> Self {
        let lock = desired.lock;
        let packages = package_set(desired, node).map(|set| Packages {
            format: set.format,
            named: named_packages(set),
            files: Artifact::Packages(set).blobs(),
            store: store_directory(node.config()),
        });
        // Of two for one path, the later holds.
        let files: BTreeMap<_, _> = lock
            .files
            .iter()
            .filter(|it| reaches(&it.only, node))
            .map(|file| (&file.to, file))
            .collect();
        let stored = |file: &kbundle_bundles::SiteFile| StoredFile {
            path: file.to.clone().into(),
            blob: file.content.blob(),
            mode: file.mode.0,
        };
        Self {
            packages,
            files: files.into_values().map(stored).collect(),
            hooks: lock
                .hooks
                .iter()
                .filter(|it| reaches(&it.only, node))
                .cloned()
                .collect(),
            addons: lock
                .addons
                .iter()
                .filter(|_| node.is_control_plane())
                .flat_map(|it| Artifact::Addon(it).blobs())
                .collect(),
        }
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        let packages = self.packages.iter().flat_map(|it| &it.files);
        let (files, hooks) = (
            self.files.iter().map(|it| it.blob),
            self.hooks.iter().map(|it| it.script.blob()),
        );
        packages
            .chain(&self.addons)
            .copied()
            .chain(files)
            .chain(hooks)
    }

    /// The hooks of this moment that have not run on the node with this content.
    pub fn hooks_due(&self, node: &Node, when: When) -> impl Iterator<Item = &SiteHook> {
        self.hooks.iter().filter(move |hook| {
            hook.when == when && !node.facts().receipt.hooks.contains(&hook_id(hook))
        })
    }
}

pub fn hook_id(hook: &SiteHook) -> Digest {
    Digest::of(format!("{} {}", hook.when.name(), hook.script.digest))
}

fn named_packages(set: &PackageSet) -> Vec<NamedPackage> {
    set.packages
        .iter()
        .filter(|package| set.names.contains(&package.name))
        .map(|package| NamedPackage {
            name: package.name.clone(),
            version: package.version.clone(),
            file: package.file.blob(),
        })
        .collect()
}

fn reaches(audience: &Audience, node: &Node) -> bool {
    audience.includes(node.config().role_and_groups())
}

fn sets_for<'a>(desired: &DesiredState<'a>, node: &Node) -> impl Iterator<Item = &'a PackageSet> {
    desired
        .lock
        .packages
        .iter()
        .filter(|set| set.platform == node.host.platform && reaches(&set.only, node))
}

/// `rocky:9.4` outranks `rocky:9`.
fn package_set<'a>(desired: &DesiredState<'a>, node: &Node) -> Option<&'a PackageSet> {
    sets_for(desired, node)
        .filter(|set| set.suits(&node.facts().distribution))
        .max_by_key(|set| set.distribution.len())
}

/// Whether the bundle has packages for hosts like this one, but not for its distribution.
pub fn lacks_distribution(desired: &DesiredState, node: &Node) -> bool {
    sets_for(desired, node).next().is_some()
        && desired
            .lock
            .packages
            .iter()
            .all(|set| !set.suits(&node.facts().distribution))
}

pub fn brings_command(desired: &DesiredState, node: &Node, command: &str) -> bool {
    let providers = PROVIDERS
        .iter()
        .filter(|(name, _)| *name == command)
        .flat_map(|(_, packages)| *packages);
    providers
        .into_iter()
        .any(|name| brings_package(desired, node, name))
}

pub fn brings_package(desired: &DesiredState, node: &Node, name: &str) -> bool {
    package_set(desired, node).is_some_and(|set| set.names.contains(name))
}

/// Whether the host has a kernel module, or joins with a package of modules that it is yet to be given.
pub fn has_module(desired: &DesiredState, node: &Node, module: &str) -> bool {
    let holds_modules = |name: &String| {
        ["kernel-modules", "linux-modules"]
            .iter()
            .any(|it| name.starts_with(it))
    };
    node.facts().kernel.modules.contains(module)
        || (node.join_state != crate::model::JoinState::Member
            && package_set(desired, node).is_some_and(|set| set.names.iter().any(holds_modules)))
}
