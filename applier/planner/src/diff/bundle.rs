//! From the bundle that runs to the one that will.

use kbundle_bundles::Digest;
use serde::Serialize;

use crate::{
    model::{DesiredState, Node},
    text::is_lower,
};

#[derive(Debug, Clone, Serialize)]
pub struct BundleInUse {
    pub id: kbundle_bundles::Digest,
    pub name: String,
    pub version: String,
    pub kubernetes: String,
}

impl std::fmt::Display for BundleInUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {} ({}, Kubernetes {})",
            self.name,
            self.version,
            self.id.short(),
            self.kubernetes
        )
    }
}

/// Signs that this may be the wrong file.
pub fn concerns(running: &[BundleInUse], next: &BundleInUse) -> Vec<String> {
    let concern = |former: &BundleInUse| {
        let change = format!(
            "{} {} takes the place of {} {}",
            next.name, next.version, former.name, former.version
        );
        if former.name != next.name {
            Some(format!("{change}, a bundle of another name"))
        } else {
            is_lower(&next.version, &former.version).then(|| format!("{change}, a higher version"))
        }
    };
    running.iter().filter_map(concern).collect()
}

/// The bundle that hosts ran until now, if they can return to it.
pub fn rollback_target(next: Digest, desired: &DesiredState) -> Option<Digest> {
    let is_same_minor = desired.cluster?.version()?.minor == desired.lock.kubernetes.minor;
    let is_of_this_minor = |node: &&Node| {
        node.object
            .and_then(|it| it.kubelet_version())
            .is_some_and(|it| it.minor == desired.lock.kubernetes.minor)
    };
    let former = desired
        .selected()
        .filter(is_of_this_minor)
        .filter_map(|node| node.facts().receipt.bundle)
        .find(|&id| id != next);
    // A bundle that has just been rolled back from is no way back.
    let is_rollback = desired
        .selected()
        .any(|node| node.facts().receipt.earlier.contains(&next));
    former.filter(|_| is_same_minor && !is_rollback && desired.inventory.upgrade.keep > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_name_or_a_lower_version_is_a_concern() {
        let bundle = |name: &str, version: &str| BundleInUse {
            id: kbundle_bundles::Digest::of(version),
            name: name.to_owned(),
            version: version.to_owned(),
            kubernetes: String::new(),
        };
        let asks =
            |from, name, to| !concerns(&[bundle("edge", from)], &bundle(name, to)).is_empty();
        assert!(
            asks("1.0.0", "core", "2.0.0")
                && asks("1.10.0", "edge", "1.9.0")
                && asks("1.0.0", "edge", "1.0.0-rc.1")
        );
        assert!(asks("2027.01", "edge", "2026.12") && asks("r10", "edge", "r9"));
        assert!(
            !asks("1.9.0", "edge", "1.10.0")
                && !asks("1.0.0", "edge", "1.0.0")
                && !asks("2026.12", "edge", "2027.01")
        );
    }
}
