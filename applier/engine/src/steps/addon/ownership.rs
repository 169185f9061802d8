//! Keeps track of which objects are an add-on's own, and prunes as the plan has said.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use kbundle_planner::{
    addons::{fields, managers},
    kube::{ObjectKey, objects::text},
    model::Note,
};
use serde_json::{Value, json};

use super::{Installer, borrowed};
use crate::{
    kube::resources::{Finder, Found},
    observe::addons::{
        notes::{self, Release},
        pruning::{HELM_POLICY, KEPT, holds_data},
    },
};

/// [`Note::objects`] is without these.
const UNLISTED: [&str; 4] = [
    "CustomResourceDefinition",
    "Namespace",
    "PersistentVolume",
    "PersistentVolumeClaim",
];
const READS_AT_ONCE: usize = 8;

impl Installer<'_> {
    /// Records which objects the add-on creates and which it borrows. That shows only before its manifests are applied.
    pub async fn note_owners(
        &self,
        objects: &BTreeMap<ObjectKey, &Value>,
        note: &mut Note,
    ) -> Result<()> {
        let (finder, manager) = (Finder::new(self.run.api), self.manager());
        let mut notes = notes::read(self.run.api).await?;
        notes.remove(&self.due.addon.name);
        let shared = BTreeSet::from_iter(notes.values().flat_map(Note::all_objects));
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
            let found = match found {
                Some(found) if !shared.contains(key) => Some(self.inherit(found).await?),
                found => found,
            };
            let known = note.borrowed.iter_mut().find(|(own, _)| own == key);
            match (found, known) {
                (Some(found), Some((_, values))) => {
                    // Before this release takes out the fields that it no longer sets.
                    let new = fields::keyed(object, &found.object);
                    borrowed::put_back(
                        self.run.api,
                        &manager,
                        &found,
                        &fields::outside(values, &new),
                    )
                    .await?;
                    *values = fields::within(values, &new);
                    fields::add(values, fields::replaced(object, &found.object, &manager));
                }
                (Some(found), None)
                    if shared.contains(key) || !managers::are_all_addons(&found.object) =>
                {
                    // A CRD's former values would downgrade it. What was applied before it was noted has no former values.
                    if key.kind() != "CustomResourceDefinition"
                        && fields::owned(&found.object, &manager).is_null()
                    {
                        note.borrowed.push((
                            key.clone(),
                            fields::replaced(object, &found.object, &manager),
                        ));
                    }
                }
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

    /// Takes over the fields of an add-on that no longer has the object, so that they go when this one drops them.
    async fn inherit(&self, mut found: Found) -> Result<Found> {
        let (manager, mut entries) = (self.manager(), managers::entries(&found.object).to_vec());
        let is_own = managers::of(&found.object).any(|it| it == manager);
        let former = entries
            .iter_mut()
            .find(|it| managers::is_an_addon(text(&it["manager"])));
        if let Some(entry) = former.filter(|_| !is_own) {
            entry["manager"] = manager.into();
            self.run
                .api
                .patch(
                    &found.path,
                    &json!({"metadata": {"managedFields": entries}}),
                )
                .await?;
            found.object["metadata"]["managedFields"] = entries.into();
        }
        Ok(found)
    }

    /// Marks what Helm must not delete. It is not only what the plan keeps: a chart may drop more once it can look at the
    /// cluster.
    pub async fn protect_data(&self, note: &mut Note) -> Result<()> {
        let (finder, api) = (Finder::new(self.run.api), self.run.api);
        let may_hold_data = |key: &&ObjectKey| {
            UNLISTED.contains(&key.kind())
                || key.kind() == "StatefulSet"
                || (key.group().contains('.') && !key.group().starts_with("rbac."))
        };
        let foreign = &self.due.pruning.foreign;
        for key in self
            .due
            .installed
            .iter()
            .filter(|key| may_hold_data(key) || foreign.contains(key))
        {
            let Some(found) = finder
                .find(key)
                .await?
                .filter(|found| foreign.contains(key) || holds_data(&self.due.prune, found))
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

    /// Deletes, or gives up, the objects that the plan named. `own` are the objects that it has now.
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
                api.delete(&found.path.with("propagationPolicy=Background"))
                    .await?;
            }
        }
        for key in &pruning.give_up {
            if let Some(found) = finder.find(key).await? {
                borrowed::give_up(api, &self.manager(), &found, note.replaced_values(key))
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
}
