//! Whether anything could give the add-ons' claims a volume.

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kbundle_addons::Document;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    kube::objects::{items, text},
    model::DesiredState,
};
use serde_json::Value;

use super::pruning::objects;
use crate::kube::{api::Api, path};

const DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";

struct Claim<'a> {
    /// The add-on's place among those that are due.
    addon: usize,
    namespace: String,
    name: String,
    spec: &'a Value,
}

/// `renderings` has those of the add-ons that are due, in their order.
pub async fn check(
    desired: &DesiredState<'_>,
    renderings: &[Option<Vec<Document>>],
    api: &Api<'_>,
) -> Result<Vec<Problem>> {
    let mut claims = Vec::new();
    for (addon, (due, rendered)) in desired.addons.iter().zip(renderings).enumerate() {
        for (key, object) in objects(due, rendered.as_deref().unwrap_or_default()) {
            let own = claims_of(object)
                .into_iter()
                .filter(|(_, spec)| text(&spec["volumeName"]).is_empty());
            claims.extend(own.map(|(name, spec)| Claim {
                addon,
                namespace: key.namespace().to_owned(),
                name,
                spec,
            }));
        }
    }
    let (mut classes, mut volumes, mut problems) =
        (Vec::<Value>::new(), Vec::<Value>::new(), Vec::new());
    if !claims.is_empty() && desired.cluster.is_some() {
        classes = api.list(&path::all::<StorageClass>()).await?;
        volumes = api.list(&path::all::<PersistentVolume>()).await?;
        volumes.retain(|it| it["status"]["phase"] == "Available");
    }
    for Claim {
        addon,
        namespace,
        name,
        spec,
    } in claims
    {
        // A later add-on waits for this one.
        let earlier = &renderings[..=addon];
        let coming = |kind| {
            earlier
                .iter()
                .flatten()
                .flatten()
                .flat_map(|it| &it.objects)
                .filter(move |it| it["kind"] == kind)
        };
        let class = spec["storageClassName"].as_str();
        let is_the_class = |it: &Value| match class {
            Some(class) => it["metadata"]["name"] == class,
            None => it["metadata"]["annotations"][DEFAULT] == "true",
        };
        let has_class = classes
            .iter()
            .chain(coming("StorageClass"))
            .any(is_the_class);
        let suits = |it: &Value| text(&it["spec"]["storageClassName"]) == class.unwrap_or_default();
        let has_volume = volumes.iter().chain(coming("PersistentVolume")).any(suits);
        // Some drivers make their class from a ConfigMap as they start.
        let makes_class = |it: &Value| it["data"].to_string().contains("kind: StorageClass");
        let may_come = coming("ConfigMap").any(makes_class) || earlier.iter().any(Option::is_none);
        let is_served = has_class || has_volume || may_come;
        let path = path::within::<PersistentVolumeClaim>(&namespace).named(&name);
        if is_served
            || (desired.cluster.is_some()
                && api
                    .find::<Value>(&path)
                    .await?
                    .is_some_and(|it| it["status"]["phase"] == "Bound"))
        {
            continue;
        }
        let lack = match class {
            None => "there is no default StorageClass".to_owned(),
            Some("") => "it asks for no StorageClass".to_owned(),
            Some(class) => format!("there is no StorageClass {class}"),
        };
        problems.push(Problem::new(
            Check::Storage,
            format!(
                "add-on {} has the claim {namespace}/{name}: {lack}, and no free volume for it",
                desired.addons[addon].addon.name
            ),
            "put an add-on that gives storage before it, such as `ready = \"local-path\"`, or name another class in its values",
        ));
    }
    Ok(problems)
}

/// The name and the spec of each claim that an object is, or makes for its first pod.
fn claims_of(object: &Value) -> Vec<(String, &Value)> {
    let (name, spec) = (text(&object["metadata"]["name"]), &object["spec"]);
    match text(&object["kind"]) {
        "PersistentVolumeClaim" => vec![(name.to_owned(), spec)],
        "StatefulSet" if spec["replicas"] != 0 => {
            let templates = items(&spec["volumeClaimTemplates"]).iter();
            templates
                .map(|it| {
                    (
                        format!("{}-{name}-0", text(&it["metadata"]["name"])),
                        &it["spec"],
                    )
                })
                .collect()
        }
        _ => Vec::new(),
    }
}
