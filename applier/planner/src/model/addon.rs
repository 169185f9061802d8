//! An add-on as one site is to get it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kbundle_bundles::{Addon, Digest, Lock};
use kbundle_manifests::inventory::DataKind;
use kbundle_protocol::{Secret, Stored};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{kube::ObjectKey, secrets::hide, text::is_lower};

/// An add-on to install or upgrade.
pub struct PendingAddon<'a> {
    pub addon: &'a Addon,
    pub values: SiteValues,
    pub timeout: Duration,
    /// Of all that decides what it installs.
    pub fingerprint: Digest,
    pub former: Note,
    /// Whether it runs already, by kbundle's doing or another's.
    pub is_running: bool,
    /// It is due only because one of its workloads is gone.
    pub is_repair: bool,
    /// It has yet to be rendered, and checked for what would not work here.
    pub is_unrehearsed: bool,
    /// The site's values may call for other images.
    pub has_values: bool,
    /// The objects that it has now, and those that it has dropped and that were kept.
    pub installed: BTreeSet<ObjectKey>,
    pub prune: BTreeSet<DataKind>,
    pub pruning: Pruning,
    /// What differs from the form in which it runs, for the plan.
    pub changes: Vec<String>,
    /// Those that it is to have. Empty if it could not be rendered.
    pub objects: BTreeSet<ObjectKey>,
    /// Some of its pods ask a registry even for an image that their node has.
    pub pulls: bool,
}

/// An add-on that the bundle has dropped, or that the site has disabled.
pub struct LeavingAddon {
    pub name: String,
    pub former: Note,
    pub timeout: Duration,
    pub pruning: Pruning,
    /// The kept objects that a chart of this run has, each with that release's name and namespace.
    pub heirs: BTreeMap<ObjectKey, (String, String)>,
}

/// What becomes of the objects that an add-on drops. Its step does no more than this.
#[derive(Debug, Default)]
pub struct Pruning {
    pub delete: BTreeSet<ObjectKey>,
    /// Others made these, so it only gives up its fields.
    pub give_up: BTreeSet<ObjectKey>,
    pub keep: BTreeSet<ObjectKey>,
    /// Others have made these under names that its chart had, which is all that Helm goes by.
    pub foreign: BTreeSet<ObjectKey>,
    /// The CRDs that the cluster has in a later form, by name.
    pub newer_definitions: BTreeSet<String>,
    /// It has Jobs or Pods, which are deleted and made again if they have changed or failed.
    pub reruns: bool,
    /// All of that, for the plan.
    pub details: Vec<String>,
}

impl Pruning {
    /// For the summary of a plan.
    pub fn deletes(&self, addon: &str) -> Vec<String> {
        let kinds = crate::plan::summary::grouped(self.delete.iter().map(|key| (key.kind(), key)));
        let kinds = Vec::from_iter(
            kinds
                .iter()
                .map(|(kind, keys)| format!("{} {kind}", keys.len())),
        );
        let dropped =
            (!kinds.is_empty()).then(|| format!("of add-on {addon}: {}", kinds.join(", ")));
        let reruns = self.reruns.then(|| {
            format!("of add-on {addon}: changed or failed Jobs and Pods, to run them again")
        });
        dropped.into_iter().chain(reruns).collect()
    }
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
    /// The name and the highest version of the chart, or else the bundle, that its CRDs may have come from.
    pub highest: Option<(String, String)>,
    /// The namespace of its Helm release.
    pub release: Option<String>,
    /// What its manifests have, but for namespaces, CRDs, volumes and claims.
    pub objects: BTreeSet<ObjectKey>,
    /// The objects that it is known to have created, and that are still there.
    pub created: BTreeSet<ObjectKey>,
    /// Those that others created, each with the values that the add-on replaced.
    pub borrowed: Vec<(ObjectKey, Value)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_pod_network: bool,
    /// It was uninstalled, and `created` has the objects that were kept.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_uninstalled: bool,
}

impl Stored for Note {
    const FORMAT: u32 = 1;
}

impl PendingAddon<'_> {
    /// The name and version by which its CRDs' age is judged: its chart's, or else the bundle's.
    fn origin(&self, lock: &Lock) -> (String, String) {
        match &self.addon.chart {
            Some(chart) => (chart.name.clone(), chart.version.clone()),
            None => (lock.name.clone(), lock.version.clone()),
        }
    }

    /// Whether the cluster has ever had it in a later version.
    pub fn is_behind(&self, lock: &Lock) -> bool {
        let (name, version) = self.origin(lock);
        self.former
            .highest
            .as_ref()
            .is_some_and(|(own, highest)| *own == name && is_lower(&version, highest))
    }

    /// [`Note::highest`] once this is installed.
    pub fn highest(&self, lock: &Lock) -> Option<(String, String)> {
        match self.is_behind(lock) {
            true => self.former.highest.clone(),
            false => Some(self.origin(lock)),
        }
    }
}

impl Note {
    /// Whether an installation has at least begun.
    pub fn is_installed(&self) -> bool {
        !self.is_uninstalled
            && (self.has_run || self.release.is_some() || self.all_objects().next().is_some())
    }

    pub fn replaced_values(&self, key: &ObjectKey) -> Option<&Value> {
        self.borrowed
            .iter()
            .find_map(|(own, values)| (own == key).then_some(values))
    }

    pub fn all_objects(&self) -> impl Iterator<Item = &ObjectKey> {
        self.objects
            .iter()
            .chain(&self.created)
            .chain(self.borrowed.iter().map(|(key, _)| key))
    }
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
        hide(&self.secrets, text)
    }
}
