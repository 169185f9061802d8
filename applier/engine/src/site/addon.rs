//! An add-on as one site is to get it.

use std::{collections::BTreeSet, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use kbundle_bundles::{Addon, Digest};
use kbundle_protocol::Secret;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// An add-on to install or upgrade.
pub struct Due<'a> {
    pub addon: &'a Addon,
    pub values: SiteValues,
    pub timeout: Duration,
    /// Of all that decides what it installs.
    pub fingerprint: Digest,
    pub former: Note,
    /// Whether it runs already, by kbundle's doing or another's.
    pub is_running: bool,
    /// The site's values may call for other images, and nothing has shown yet that they do not.
    pub is_unrehearsed: bool,
}

/// What the cluster remembers of an add-on.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Note {
    /// `None` while a change is under way, and after one that failed.
    pub fingerprint: Option<Digest>,
    /// It has been ready once.
    pub has_run: bool,
    /// The chart's.
    pub version: Option<String>,
    /// The namespace of its Helm release.
    pub release: Option<String>,
    /// What its manifests made: each a namespace and `KIND.GROUP/NAME`.
    pub objects: BTreeSet<(String, String)>,
}

#[derive(Default)]
pub struct SiteValues {
    /// Files for Helm, of which each outranks those before. The last holds the secrets.
    pub texts: Vec<Secret>,
    pub secrets: Vec<Secret>,
}

impl SiteValues {
    /// All but the secrets.
    pub fn public(&self) -> &[Secret] {
        self.texts.split_last().map_or(&[], |(_, others)| others)
    }

    /// Helm and the API server quote what they reject.
    pub fn scrub(&self, text: &str) -> String {
        let secrets = self.secrets.iter().map(Secret::expose);
        let forms = secrets.flat_map(|it| {
            [
                STANDARD.encode(it),
                json!(it).to_string().trim_matches('"').to_owned(),
            ]
            .into_iter()
            .chain(it.lines().map(str::to_owned))
        });
        let mut forms = Vec::from_iter(forms.filter(|form| !form.trim().is_empty()));
        // Or a secret that holds another would be hidden only in part.
        forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
        forms
            .iter()
            .fold(text.to_owned(), |text, form| text.replace(form, "[secret]"))
    }
}
