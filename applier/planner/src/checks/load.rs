//! What blocks `load`.

use std::collections::BTreeSet;

use kbundle_bundles::Image;
use kbundle_manifests::Check;

use super::{disk, unwaived};
use crate::{
    Problem,
    diff::NodeDiff,
    model::{DesiredState, RuntimeKind},
};

/// A ConfigMap holds a mebibyte.
const LARGEST_LIST: usize = 1_000_000;

pub fn blockers(desired: &DesiredState, images: &[Image], forgotten: &[String]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let has_signers =
        desired.inventory.signers.is_some() || desired.settings.record.signers.is_some();
    if has_signers && !desired.inventory.allow_load && !images.is_empty() {
        problems.push(Problem::new(
            Check::Signature,
            "this cluster takes only signed bundles, and nobody has signed these images",
            "put them in a bundle, or set `allow-load = true` at the top of the inventory",
        ));
    }
    let mut refuse =
        |cause: String, remedy| problems.push(Problem::new(Check::Images, cause, remedy));
    for name in BTreeSet::from_iter(images.iter().map(Image::name)) {
        let own = || images.iter().filter(|it| it.name() == name);
        let takes_it = |platform| {
            desired.selected().any(|node| {
                node.host.platform == platform && node.runtime.kind != RuntimeKind::Named
            })
        };
        if desired.lock.images.iter().any(|it| it.name() == name) {
            refuse(
                format!("the bundle has an image named {name}"),
                "give this one another tag, or put it in the next bundle",
            );
        } else if !own().any(|it| takes_it(it.platform)) {
            let platforms = Vec::from_iter(own().map(|it| it.platform.to_string())).join(" and ");
            refuse(
                format!("{name} is for {platforms}, and no node with containerd is"),
                "save it for the nodes' platform",
            );
        }
    }
    for node in desired.selected().filter(|it| !it.waives(Check::Images)) {
        let suits = |image: &Image| {
            image.platform == node.host.platform && node.runtime.kind != RuntimeKind::Named
        };
        let lacks = |name: &String| !images.iter().any(|it| it.name() == *name && suits(it));
        for name in BTreeSet::from_iter(images.iter().map(Image::name).filter(lacks)) {
            let cause = format!(
                "{} cannot get {name}: that takes containerd, and a sound image for {}",
                node.name, node.host.platform
            );
            refuse(
                cause,
                "save it for that platform too, or go on with --skip-check images; -v says why an image was not read",
            );
        }
    }
    let before = desired.cluster.map_or(&[][..], |it| &it.loaded.images);
    for name in forgotten
        .iter()
        .filter(|name| before.iter().all(|it| it.name() != **name))
    {
        refuse(
            format!("no image named {name} is loaded"),
            "see `kbundle status`",
        );
    }
    if serde_json::json!(desired.loaded).to_string().len() > LARGEST_LIST {
        refuse(
            "the cluster cannot note so many loaded images".to_owned(),
            "put them in a bundle, or let some go with --forget",
        );
    }
    problems
}

/// The hosts that have no room to import the images.
pub fn shortages(desired: &DesiredState, diffs: &[NodeDiff]) -> Vec<Problem> {
    let of_host = |diff: &NodeDiff| {
        Vec::from_iter(
            disk::check(desired, diff, true)
                .into_iter()
                .map(|it| it.on(&diff.node.name)),
        )
    };
    unwaived(desired, diffs.iter().flat_map(of_host).collect())
}
