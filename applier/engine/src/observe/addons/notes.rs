//! What the cluster remembers of its add-ons.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::BufReader,
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::read::GzDecoder;
use kbundle_addons::{Document, documents};
use kbundle_planner::{
    kube::{ObjectKey, objects::List},
    model::Note,
};
use kbundle_protocol::Stored;
use serde_json::{Value, json};

use crate::kube::{SYSTEM_SECRETS, api::Api};

/// A Secret, since a fingerprint would let its reader guess at secret values.
const NAME: &str = "kbundle-addons";

pub async fn read(api: &Api<'_>) -> Result<BTreeMap<String, Note>> {
    let secret: Value = api
        .find(&format!("{SYSTEM_SECRETS}/{NAME}"))
        .await?
        .unwrap_or_default();
    let note = |(name, text): (&String, &Value)| {
        let json = STANDARD.decode(text.as_str().unwrap_or_default())?;
        Ok((name.clone(), Note::parse(&json)?))
    };
    let notes: Result<_> = secret["data"]
        .as_object()
        .into_iter()
        .flatten()
        .map(note)
        .collect();
    notes.with_context(|| format!("reading the Secret kube-system/{NAME}"))
}

pub async fn write(api: &Api<'_>, addon: &str, note: &Note) -> Result<()> {
    let data = json!({addon: STANDARD.encode(serde_json::to_vec(&note.versioned())?)});
    api.put(
        SYSTEM_SECRETS,
        &json!({"metadata": {"name": NAME}, "data": data}),
    )
    .await
}

/// A revision of a release, as Helm keeps it.
pub struct Release {
    pub path: String,
    status: String,
    /// This revision and the one that is deployed, as Helm encodes them, each with its status.
    revisions: Vec<(String, String)>,
}

impl Release {
    pub async fn latest(api: &Api<'_>, name: &str, namespace: &str) -> Result<Option<Self>> {
        let secrets = format!("/api/v1/namespaces/{namespace}/secrets");
        let selector = format!("owner%3Dhelm,name%3D{name},status!%3Dsuperseded");
        let revisions = api
            .get::<List<Value>>(&format!("{secrets}?labelSelector={selector}"))
            .await?
            .items;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let latest = revisions
            .iter()
            .map(|it| &it["metadata"])
            .max_by_key(|it| text(&it["labels"]["version"]).parse::<u64>().ok());
        Ok(latest.map(|it| Self {
            path: format!("{secrets}/{}", text(&it["name"])),
            status: text(&it["labels"]["status"]),
            revisions: revisions
                .iter()
                .map(|it| {
                    (
                        text(&it["metadata"]["labels"]["status"]),
                        text(&it["data"]["release"]),
                    )
                })
                .collect(),
        }))
    }

    /// The objects of the deployed revision and, if `attempted`, of those that failed since.
    pub fn objects(&self, namespace: &str, attempted: bool) -> Result<BTreeSet<ObjectKey>> {
        let mut objects = BTreeSet::new();
        for (_, encoded) in self
            .revisions
            .iter()
            .filter(|(status, _)| attempted || status == "deployed")
        {
            let zipped = STANDARD.decode(STANDARD.decode(encoded)?)?;
            let release: Value = serde_json::from_reader(BufReader::new(GzDecoder::new(&*zipped)))
                .context("reading a Helm release")?;
            let documents = documents(release["manifest"].as_str().unwrap_or_default())?;
            objects.extend(
                documents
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
