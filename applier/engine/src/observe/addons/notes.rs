//! What the cluster remembers of its add-ons.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::BufReader,
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::read::GzDecoder;
use k8s_openapi::api::core::v1::Secret;
use kbundle_addons::{Document, documents};
use kbundle_planner::{kube::ObjectKey, model::Note};
use kbundle_protocol::Stored;
use kube_core::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kube::{
    api::Api,
    path::{self, ApiPath},
};

/// A Secret, since a fingerprint would let its reader guess at secret values.
const NAME: &str = "kbundle-addons";

pub async fn read(api: &Api<'_>) -> Result<BTreeMap<String, Note>> {
    let secret: Secret = api
        .find(&path::system::<Secret>().named(NAME))
        .await?
        .unwrap_or_default();
    let notes: Result<_> = secret
        .data
        .into_iter()
        .flatten()
        .map(|(name, json)| Ok((name, Note::parse(&json.0)?)))
        .collect();
    notes.with_context(|| format!("reading the Secret kube-system/{NAME}"))
}

pub async fn write(api: &Api<'_>, addon: &str, note: &Note) -> Result<()> {
    let data = json!({addon: STANDARD.encode(serde_json::to_vec(&note.versioned())?)});
    api.put(
        &path::system::<Secret>(),
        &json!({"metadata": {"name": NAME}, "data": data}),
    )
    .await
}

pub async fn forget(api: &Api<'_>, addon: &str) -> Result<()> {
    api.patch(
        &path::system::<Secret>().named(NAME),
        &json!({"data": {addon: null}}),
    )
    .await
    .map(drop)
}

/// A revision of a release, as Helm keeps it.
pub struct Release {
    pub path: ApiPath,
    status: String,
    /// This revision and the one that is deployed, as Helm encodes them, each with its status.
    revisions: Vec<(String, Vec<u8>)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Revision {
    /// Its objects, without hooks and the `crds` directory.
    pub manifest: String,
    /// The values that it was given, merged.
    pub config: Value,
}

impl Release {
    pub async fn latest(api: &Api<'_>, name: &str, namespace: &str) -> Result<Option<Self>> {
        let secrets = path::within::<Secret>(namespace);
        let selected = secrets
            .clone()
            .labels(&format!("owner=helm,name={name},status!=superseded"));
        let revisions: Vec<Secret> = api.list(&selected).await?;
        let label =
            |secret: &Secret, key: &str| secret.labels().get(key).cloned().unwrap_or_default();
        let encoded = |secret: &Secret| Some(secret.data.as_ref()?.get("release")?.0.clone());
        let latest = revisions
            .iter()
            .max_by_key(|it| label(it, "version").parse::<u64>().ok());
        Ok(latest.map(|it| Self {
            path: secrets.named(it.name_any()),
            status: label(it, "status"),
            revisions: revisions
                .iter()
                .map(|it| (label(it, "status"), encoded(it).unwrap_or_default()))
                .collect(),
        }))
    }

    /// Deletes all of a release's revisions, and none of its objects.
    pub async fn forget(api: &Api<'_>, name: &str, namespace: &str) -> Result<()> {
        let secrets = path::within::<Secret>(namespace);
        for revision in api
            .list::<Secret>(&secrets.clone().labels(&format!("owner=helm,name={name}")))
            .await?
        {
            api.delete(&secrets.clone().named(revision.name_any()))
                .await?;
        }
        Ok(())
    }

    /// The deployed revision and, if `attempted`, those that failed since.
    pub fn revisions(&self, attempted: bool) -> Result<Vec<Revision>> {
        let decode = |(_, encoded): &(String, Vec<u8>)| {
            let zipped = STANDARD.decode(encoded)?;
            serde_json::from_reader(BufReader::new(GzDecoder::new(&*zipped)))
                .context("reading a Helm release")
        };
        self.revisions
            .iter()
            .filter(|(status, _)| attempted || status == "deployed")
            .map(decode)
            .collect()
    }

    /// The objects of those revisions.
    pub fn objects(&self, namespace: &str, attempted: bool) -> Result<BTreeSet<ObjectKey>> {
        let mut objects = BTreeSet::new();
        for revision in self.revisions(attempted)? {
            objects.extend(
                documents(&revision.manifest)?
                    .iter()
                    .flat_map(Document::names)
                    .map(|name| ObjectKey::new(&name, namespace)),
            );
        }
        Ok(objects)
    }

    pub fn is_deployed(&self) -> bool {
        self.status == "deployed"
    }

    /// Helm is at work on it, or was ended while it was.
    pub fn is_pending(&self) -> bool {
        self.status.starts_with("pending-")
    }
}
