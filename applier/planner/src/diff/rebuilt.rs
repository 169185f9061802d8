//! Images that another of the same tag has replaced, and the pods that still run them.

use std::collections::{BTreeMap, BTreeSet};

use kbundle_addons::ObjectName;
use kbundle_bundles::{
    Digest, Image,
    published::{Document, Published},
};
use kbundle_manifests::manifest::ImageName;
use kbundle_protocol::HostImage;
use serde_json::Value;

use crate::kube::{
    ObjectKey,
    objects::{containers, controller, has_ended, items, text},
};

/// By name, every digest by which a pod's status may show a former image of that name.
pub type Superseded = BTreeMap<String, BTreeSet<Digest>>;

/// `earlier` has the images of each earlier bundle.
pub fn superseded<'a>(now: &[&Image], earlier: impl Iterator<Item = &'a [Image]>) -> Superseded {
    let current = BTreeMap::from_iter(
        now.iter()
            .map(|it| ((it.name(), it.platform), it.config.digest)),
    );
    let mut found = Superseded::new();
    for images in earlier {
        for image in images {
            let config = current.get(&(image.name(), image.platform));
            if let Some(&config) = config.filter(|&&config| config != image.config.digest) {
                let still_in_use = digests(now.iter().copied(), config);
                found
                    .entry(image.name())
                    .or_default()
                    .extend(&digests(images.iter(), image.config.digest) - &still_in_use);
            }
        }
    }
    found
}

/// containerd takes all images with one config for one, whatever their names, and reports any of their digests.
fn digests<'a>(all: impl Iterator<Item = &'a Image> + Clone, config: Digest) -> BTreeSet<Digest> {
    let mut digests = BTreeSet::new();
    for image in all.clone().filter(|it| it.config.digest == config) {
        let imported = HostImage {
            names: Vec::new(),
            config: image.config.blob(),
            layers: image.carried_layers().collect(),
            documents: Vec::new(),
        };
        let pushed = Published::all(all.clone().filter(|it| it.name() == image.name()));
        let pushed = pushed
            .iter()
            .map(Published::top)
            .chain([Document::manifest(image)]);
        digests.extend(
            pushed
                .map(|it| it.descriptor.digest)
                .chain([imported.manifest_digest()]),
        );
        digests.extend(image.documents().map(|it| it.digest));
    }
    digests
}

/// The name under which one of the pod's containers runs a former image.
pub fn former_image(superseded: &Superseded, pod: &Value) -> Option<String> {
    let statuses = || {
        ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|key| items(&pod["status"][key]))
    };
    containers(&pod["spec"])
        .filter(|_| !has_ended(pod))
        .find_map(|container| {
            let name = text(&container["image"])
                .parse::<ImageName>()
                .ok()?
                .to_string();
            let id = text(&statuses().find(|it| it["name"] == container["name"])?["imageID"]);
            superseded
                .get(&name)?
                .contains(&id.rsplit('@').next()?.parse().ok()?)
                .then_some(name)
        })
}

/// The Deployment, DaemonSet or StatefulSet that a pod belongs to.
pub fn workload(pod: &Value) -> Option<ObjectKey> {
    let (owner, metadata) = (controller(pod)?, &pod["metadata"]);
    let (kind, name) = match (text(&owner["kind"]), text(&owner["name"])) {
        // A Deployment names its ReplicaSets so.
        ("ReplicaSet", name) => (
            "Deployment",
            name.strip_suffix(metadata["labels"]["pod-template-hash"].as_str()?)?
                .strip_suffix('-')?,
        ),
        other => other,
    };
    let name = ObjectName {
        group: text(&owner["apiVersion"]).split('/').next()?.to_owned(),
        kind: kind.to_owned(),
        namespace: None,
        name: name.to_owned(),
    };
    Some(ObjectKey::new(&name, text(&metadata["namespace"]))).filter(ObjectKey::is_workload)
}
