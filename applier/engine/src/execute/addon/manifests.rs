//! An add-on that is plain manifests.

use std::collections::BTreeSet;

use anyhow::Result;
use kbundle_addons::{Document, ObjectName};
use serde_json::json;

use super::{Installer, words};
use crate::{addons::notes, execute::nodes::until_within};

/// Deleting one of these would take data with it, so it stays when the manifests drop it.
const KEPT: [&str; 4] = [
    "CustomResourceDefinition",
    "Namespace",
    "PersistentVolume",
    "PersistentVolumeClaim",
];
/// An operator in the same manifests may have yet to register its kinds, or to serve its webhook.
const PASSING: [&str; 2] = ["no matches for kind", "failed calling webhook"];

impl Installer<'_> {
    pub async fn apply_manifests(&self, documents: &[Document]) -> Result<()> {
        if let Some(name) = &self.due.addon.namespace {
            self.run
                .api
                .put("/api/v1/namespaces", &json!({"metadata": {"name": name}}))
                .await?;
        }
        let is_first = |document: &&Document| {
            document
                .names()
                .all(|it| it.is_definition() || it.kind == "Namespace")
        };
        let (first, rest): (Vec<_>, Vec<_>) = documents.iter().partition(is_first);
        self.apply_first(&first).await?;
        until_within(self.due.timeout, async || match self.apply(&rest).await {
            Err(error) if PASSING.iter().any(|it| error.to_string().contains(it)) => {
                Ok(Err(error.to_string()))
            }
            result => result.map(Ok),
        })
        .await?;
        self.await_objects(&rest).await
    }

    /// What other objects need in order to be accepted.
    pub async fn apply_first(&self, documents: &[&Document]) -> Result<()> {
        self.apply(documents).await?;
        self.await_objects(documents).await
    }

    async fn apply(&self, documents: &[&Document]) -> Result<()> {
        let namespace = self.due.addon.namespace();
        // Given a namespace, kubectl refuses objects that name another.
        let is_at_home = |document: &&Document| {
            document
                .names()
                .all(|it| it.namespace.is_none_or(|it| it == namespace))
        };
        let (own, others): (Vec<_>, Vec<_>) = documents.iter().copied().partition(is_at_home);
        let mut outcome = Ok(());
        for (documents, flags) in [(own, &["--namespace", namespace][..]), (others, &[])] {
            if !documents.is_empty() {
                let text =
                    Vec::from_iter(documents.iter().map(|it| format!("---\n{}", it.text))).concat();
                let arguments = words(
                    &[
                        &[
                            "apply",
                            "--server-side",
                            "--force-conflicts",
                            "--field-manager=kbundle",
                        ],
                        flags,
                    ]
                    .concat(),
                );
                // Both are tried, since one may hold what the other waits for.
                outcome = outcome.and(
                    self.client(
                        "kubectl",
                        arguments,
                        vec![("--filename".to_owned(), text.into())],
                    )
                    .await
                    .map(drop),
                );
            }
        }
        outcome
    }

    pub fn namespace_of(&self, name: &ObjectName) -> String {
        name.namespace
            .as_deref()
            .unwrap_or(self.due.addon.namespace())
            .to_owned()
    }

    pub fn object_list(&self, documents: &[Document]) -> BTreeSet<(String, String)> {
        let names = documents
            .iter()
            .flat_map(Document::names)
            .filter(|it| !KEPT.contains(&&*it.kind));
        names
            .map(|it| {
                (
                    self.namespace_of(&it),
                    format!("{}.{}/{}", it.kind, it.group, it.name),
                )
            })
            .collect()
    }

    /// Deletes the objects that its manifests no longer have, unless they moved to an add-on's that is installed.
    pub async fn prune(&self, dropped: BTreeSet<(String, String)>) -> Result<()> {
        if dropped.is_empty() {
            return Ok(());
        }
        let mut others = notes::read(self.run.api).await?;
        others.remove(&self.due.addon.name);
        // An object that has no namespace is noted under its add-on's, which may differ or have changed.
        let current = self.object_list(&self.render().await?);
        let wanted: Vec<_> = others
            .values()
            .flat_map(|note| &note.objects)
            .chain(&current)
            .collect();
        for (namespace, object) in &dropped {
            let place = ["--namespace", namespace, "--ignore-not-found", object];
            let found = self.client(
                "kubectl",
                words(
                    &[
                        &[
                            "get",
                            "--output=jsonpath={.metadata.namespace}/{.metadata.name}",
                        ],
                        &place[..],
                    ]
                    .concat(),
                ),
                Vec::new(),
            );
            let found = match found.await {
                Err(error) if error.to_string().contains("doesn't have a resource type") => {
                    continue;
                }
                found => found?,
            };
            if !wanted.iter().any(|(other, same)| {
                same == object && (other == namespace || found.starts_with('/'))
            }) {
                self.client(
                    "kubectl",
                    words(&[&["delete", "--wait=false"], &place[..]].concat()),
                    Vec::new(),
                )
                .await?;
            }
        }
        Ok(())
    }
}
