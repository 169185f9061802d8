//! An add-on that is plain manifests.

use anyhow::Result;
use k8s_openapi::api::core::v1::Namespace;
use kbundle_addons::{Document, ObjectName};
use kbundle_planner::{addons::fields::text_to_apply, kube::ObjectKey, model::Note};
use serde_json::{Value, json};

use super::{Installer, readiness::has_condition, words};
use crate::{kube::path, wait::until_within};

/// An operator in the same manifests may have yet to register its kinds, or to serve its webhook.
const PASSING: [&str; 2] = ["no matches for kind", "failed calling webhook"];

impl Installer<'_> {
    pub async fn apply_manifests(&self, documents: &[Document], note: &Note) -> Result<()> {
        if let Some(name) = &self.due.addon.namespace {
            self.run
                .api
                .put(
                    &path::all::<Namespace>(),
                    &json!({"metadata": {"name": name}}),
                )
                .await?;
        }
        let is_first = |document: &&Document| {
            document
                .names()
                .all(|it| it.is_definition() || it.kind == "Namespace")
        };
        let (first, rest): (Vec<_>, Vec<_>) = documents.iter().partition(is_first);
        self.apply_first(&first).await?;
        let is_own = |name: &ObjectName| {
            note.created
                .contains(&ObjectKey::new(name, self.due.addon.namespace()))
        };
        self.delete_runs(&rest, |name, object| {
            is_own(name)
                && (has_condition(object, "Failed") || object["status"]["phase"] == "Failed")
        })
        .await?;
        until_within(self.due.timeout, async || match self.apply(&rest).await {
            // A Job or a Pod cannot be changed, only made again.
            Err(error)
                if self
                    .delete_runs(&rest, |name, _| {
                        is_own(name) && is_immutable(name, &error.to_string())
                    })
                    .await? =>
            {
                Ok(Err(error.to_string()))
            }
            Err(error) if PASSING.iter().any(|it| error.to_string().contains(it)) => {
                Ok(Err(error.to_string()))
            }
            result => result.map(Ok),
        })
        .await?;
        self.await_objects(&rest).await
    }

    /// Deletes those of the Jobs and Pods that are `chosen`, and says whether there were any.
    async fn delete_runs(
        &self,
        documents: &[&Document],
        chosen: impl Fn(&ObjectName, &Value) -> bool,
    ) -> Result<bool> {
        let mut any = false;
        for name in documents
            .iter()
            .flat_map(|it| it.names())
            .filter(|it| ["Job", "Pod"].contains(&&*it.kind))
        {
            if let Some(path) = self.path(&name)
                && self
                    .run
                    .api
                    .find(&path)
                    .await?
                    .is_some_and(|object| chosen(&name, &object))
            {
                self.run
                    .api
                    .delete(&path.with("propagationPolicy=Background"))
                    .await?;
                any = true;
            }
        }
        Ok(any)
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
                let text = String::from_iter(documents.into_iter().map(text_to_apply));
                let arguments = words(
                    &[
                        &[
                            "apply",
                            "--server-side",
                            "--force-conflicts",
                            "--field-manager",
                            &self.manager(),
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
}

fn is_immutable(name: &ObjectName, complaint: &str) -> bool {
    complaint.contains(&format!("\"{}\" is invalid", name.name))
        && ["field is immutable", "pod updates may not change"]
            .iter()
            .any(|it| complaint.contains(it))
}
