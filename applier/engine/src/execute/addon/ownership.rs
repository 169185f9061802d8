//! Keeps track of which objects are an add-on's own, and prunes as the plan has said.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Installer;
use crate::{
    addons::{
        notes::Release,
        pruning::{HELM_POLICY, KEPT, MANAGER, holds_data, is_only_kbundles},
    },
    cluster::{
        objects::items,
        resources::{Finder, Found, ObjectKey},
    },
    site::Note,
};

/// [`Note::objects`] is without these.
const UNLISTED: [&str; 4] = [
    "CustomResourceDefinition",
    "Namespace",
    "PersistentVolume",
    "PersistentVolumeClaim",
];
/// The field manager of the values that are put back.
const RESTORER: &str = "before-kbundle";
const READS_AT_ONCE: usize = 8;

impl Installer<'_> {
    /// Before manifests are applied, while it still shows who has made what.
    pub async fn note_owners(
        &self,
        objects: &BTreeMap<ObjectKey, &Value>,
        note: &mut Note,
    ) -> Result<()> {
        let finder = Finder::new(self.run.api);
        let unknown = objects
            .iter()
            .filter(|(key, _)| !note.created.contains(key));
        let reads = stream::iter(unknown)
            .map(async |(key, &object)| anyhow::Ok((key, object, finder.find(key).await?)));
        for (key, object, found) in reads
            .buffered(READS_AT_ONCE)
            .try_collect::<Vec<_>>()
            .await?
        {
            let is_known = note.replaced_values(key).is_some();
            match found {
                Some(_) if is_known => {}
                Some(found) if !is_only_kbundles(&found.object) => note
                    .borrowed
                    .push((key.clone(), replaced(&as_stored(object), &found.object))),
                _ => {
                    note.borrowed.retain(|(own, _)| own != key);
                    note.created.insert(key.clone());
                }
            }
        }
        note.objects.extend(
            objects
                .keys()
                .filter(|key| !UNLISTED.contains(&key.kind()))
                .cloned(),
        );
        Ok(())
    }

    /// Before Helm runs. It is not only what the plan keeps: a chart may drop more once it can look at the cluster.
    pub async fn protect_data(&self, note: &mut Note) -> Result<()> {
        let (finder, api) = (Finder::new(self.run.api), self.run.api);
        let may_hold_data = |key: &&ObjectKey| {
            UNLISTED.contains(&key.kind())
                || (key.group().contains('.') && !key.group().starts_with("rbac."))
        };
        for key in self.due.installed.iter().filter(may_hold_data) {
            let Some(found) = finder
                .find(key)
                .await?
                .filter(|found| holds_data(self.due, found))
            else {
                continue;
            };
            if found.object["metadata"]["annotations"][HELM_POLICY] != "keep" {
                api.patch(
                    &found.path,
                    &json!({"metadata": {"annotations": {HELM_POLICY: "keep", KEPT: "true"}}}),
                )
                .await?;
            }
        }
        note.created.extend(self.due.pruning.keep.iter().cloned());
        Ok(())
    }

    /// `own` are the objects that it has now.
    pub async fn prune(&self, own: &BTreeSet<ObjectKey>, note: &mut Note) -> Result<()> {
        let (addon, pruning, api) = (self.due.addon, &self.due.pruning, self.run.api);
        // Helm has the last word on what its release has.
        let released = match addon.chart {
            Some(_) => Release::latest(api, &addon.name, addon.namespace()).await?,
            None => None,
        };
        let released = released
            .map(|it| it.objects(addon.namespace(), false))
            .transpose()?
            .unwrap_or_default();
        let finder = Finder::new(api);
        for key in pruning.delete.difference(&released) {
            if let Some(found) = finder.find(key).await? {
                api.delete(&format!("{}?propagationPolicy=Background", found.path))
                    .await?;
            }
        }
        for key in &pruning.give_up {
            if let Some(found) = finder.find(key).await? {
                self.give_up(&found, note.replaced_values(key))
                    .await
                    .with_context(|| format!("giving up {}", found.title()))?;
            }
        }
        note.objects.retain(|key| own.contains(key));
        note.borrowed.retain(|(key, _)| own.contains(key));
        note.created
            .retain(|key| own.contains(key) && addon.chart.is_none());
        note.created.extend(pruning.keep.iter().cloned());
        Ok(())
    }

    /// Puts back the values that it replaced, and takes out the fields that it added.
    async fn give_up(
        &self,
        Found { path, object, .. }: &Found,
        replaced: Option<&Value>,
    ) -> Result<()> {
        let api = self.run.api;
        let named = |mut fields: Value| {
            (fields["apiVersion"], fields["kind"]) =
                (object["apiVersion"].clone(), object["kind"].clone());
            fields["metadata"]["name"] = object["metadata"]["name"].clone();
            fields
        };
        if let Some(values) = replaced.filter(|it| it.is_object())
            && let Err(refusal) = api
                .try_apply(path, RESTORER, &named(values.clone()))
                .await?
        {
            bail!(refusal);
        }
        // Without a note of the values before, or where the object cannot do without them, its fields stay as they are.
        if replaced.is_none()
            || api
                .try_apply(path, MANAGER, &named(json!({})))
                .await?
                .is_err()
        {
            let live: Value = api.get(path).await?;
            let others = items(&live["metadata"]["managedFields"])
                .iter()
                .filter(|entry| entry["manager"] != MANAGER);
            let others = Some(Vec::from_iter(others.cloned()))
                .filter(|it| !it.is_empty())
                .unwrap_or(vec![json!({})]);
            api.patch(path, &json!({"metadata": {"managedFields": others}}))
                .await?;
        }
        Ok(())
    }
}

/// With a Secret's `stringData` under `data`, where the API puts it.
fn as_stored(object: &Value) -> Value {
    let mut object = object.clone();
    let plain = object
        .as_object_mut()
        .and_then(|fields| fields.remove("stringData"));
    for key in plain
        .iter()
        .filter_map(Value::as_object)
        .flat_map(|it| it.keys())
    {
        if object["data"].is_null() || object["data"].is_object() {
            object["data"][key] = true.into();
        }
    }
    object
}

/// The part of `live` that applying `new` replaces, or null.
fn replaced(new: &Value, live: &Value) -> Value {
    let is_named = |list: &[Value]| list.iter().all(|item| item["name"].is_string());
    match (new, live) {
        (Value::Object(new), Value::Object(_)) => {
            let fields = new
                .iter()
                .map(|(key, new)| (key.clone(), replaced(new, &live[key])));
            let fields = serde_json::Map::from_iter(fields.filter(|(_, old)| !old.is_null()));
            if fields.is_empty() {
                Value::Null
            } else {
                fields.into()
            }
        }
        // Containers are merged by name. Other lists may be replaced whole.
        (Value::Array(new), Value::Array(live))
            if is_named(new) && is_named(live) && live.iter().all(|it| it["image"].is_string()) =>
        {
            let item = |new: &Value| {
                let mut old = Some(replaced(
                    new,
                    live.iter().find(|it| it["name"] == new["name"])?,
                ))
                .filter(Value::is_object)?;
                old["name"] = new["name"].clone();
                Some(old)
            };
            Some(Vec::from_iter(new.iter().filter_map(item)))
                .filter(|it| !it.is_empty())
                .into()
        }
        _ if new == live => Value::Null,
        _ => live.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_values_that_are_overwritten_are_remembered() {
        let containers = |image| json!([{"name": "dns", "image": image, "args": ["a"]}]);
        let live = json!({"kind": "A", "data": {"own": "b2xk", "other": "eA=="}, "spec": {"replicas": 2, "containers": containers("old")}});
        let new = json!({"kind": "A", "stringData": {"own": "new", "added": "x"}, "spec": {"replicas": 3, "paused": true, "containers": containers("new")}});
        assert_eq!(
            replaced(&as_stored(&new), &live),
            json!({"data": {"own": "b2xk"}, "spec": {"replicas": 2, "containers": [{"name": "dns", "image": "old"}]}})
        );
        assert_eq!(replaced(&live, &live), Value::Null);
    }
}
