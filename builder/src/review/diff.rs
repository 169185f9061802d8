//! What was added, removed and changed between two locks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use kbundle_bundles::{Artifact, Digest, Lock, PackageSet, Platform};
use serde::Serialize;

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    pub change: Kind,
    /// An artifact's name, an image's repository, `DISTRIBUTION/PACKAGE`, or `bundle` for the lock's own settings.
    pub name: String,
    pub platform: Option<Platform>,
    pub fields: Vec<Field>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Added,
    Removed,
    Changed,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Field {
    pub field: &'static str,
    pub old: Option<String>,
    pub new: Option<String>,
}

type Facts = Vec<(&'static str, String)>;

/// Empty only if the locks are equal.
pub fn diff(old: &Lock, new: &Lock) -> Vec<Change> {
    let mut sides = BTreeMap::<_, [Vec<Artifact>; 2]>::new();
    for (side, lock) in [old, new].into_iter().enumerate() {
        for artifact in lock.artifacts() {
            let name = match artifact {
                Artifact::Image(image) => image.repository.clone(),
                _ => artifact.name(),
            };
            let order = ["program", "image", "addon", "packages", "file", "hook"]
                .iter()
                .position(|&kind| kind == artifact.kind());
            sides.entry((order, name, artifact.platform())).or_default()[side].push(artifact);
        }
    }

    let mut changes = Vec::from_iter(compare(
        "bundle",
        None,
        Some(settings(old)),
        Some(settings(new)),
    ));
    for ((_, name, platform), [before, after]) in sides {
        for (before, after) in pair(before, after) {
            let change = compare(&name, platform, before.map(facts), after.map(facts));
            // Other files under the same download's digest must show, whatever else changed.
            let swapped = matches!((before, after), (Some(Artifact::Binary(old)), Some(Artifact::Binary(new))) if old.digest == new.digest && old.files != new.files);
            let unexplained = swapped || (change.is_none() && before != after);
            changes.extend(change);
            if let (Some(Artifact::Packages(old)), Some(Artifact::Packages(new))) = (before, after)
            {
                changes.extend(package_changes(old, new));
            }
            if unexplained {
                changes.extend(compare(
                    &name,
                    platform,
                    before.map(summary),
                    after.map(summary),
                ));
            }
        }
    }
    if changes.is_empty() && old.manifest != new.manifest {
        let text = |lock: &Lock| {
            Some(vec![(
                "manifest",
                lock.manifest
                    .as_ref()
                    .map_or("none".to_owned(), |it| Digest::of(it).to_string()),
            )])
        };
        changes.extend(compare("bundle", None, text(old), text(new)));
    }
    if changes.is_empty() && old != new {
        changes.extend(compare("bundle", None, Some(whole(old)), Some(whole(new))));
    }
    changes
}

/// Matches equal tags. If one image is then left on each side, its tag has changed.
fn pair<'a>(
    before: Vec<Artifact<'a>>,
    after: Vec<Artifact<'a>>,
) -> Vec<(Option<Artifact<'a>>, Option<Artifact<'a>>)> {
    let key = |it: Artifact| {
        (
            it.name(),
            matches!(it, Artifact::File(_)).then(|| it.only().clone()),
        )
    };
    let mut added: BTreeMap<_, _> = after.into_iter().map(|it| (key(it), it)).collect();
    let mut pairs: Vec<_> = before
        .into_iter()
        .map(|it| (Some(it), added.remove(&key(it))))
        .collect();
    let mut removed: Vec<_> = pairs
        .iter_mut()
        .filter(|(_, after)| after.is_none())
        .collect();
    if let ([(_, after)], 1) = (removed.as_mut_slice(), added.len()) {
        *after = added.pop_first().map(|(_, artifact)| artifact);
    }
    pairs.extend(added.into_values().map(|artifact| (None, Some(artifact))));
    pairs
}

fn compare(
    name: &str,
    platform: Option<Platform>,
    old: Option<Facts>,
    new: Option<Facts>,
) -> Option<Change> {
    let (change, names) = match (&old, &new) {
        (Some(facts), Some(_)) => (Kind::Changed, facts),
        (Some(facts), None) => (Kind::Removed, facts),
        (None, facts) => (Kind::Added, facts.as_ref()?),
    };
    let value = |facts: &Option<Facts>, at: usize| Some(facts.as_ref()?.get(at)?.1.clone());
    let fields = names.iter().enumerate().map(|(at, &(field, _))| Field {
        field,
        old: value(&old, at),
        new: value(&new, at),
    });
    let fields: Vec<_> = fields.filter(|field| field.old != field.new).collect();
    (!fields.is_empty()).then(|| Change {
        change,
        name: name.to_owned(),
        platform,
        fields,
    })
}

fn settings(lock: &Lock) -> Facts {
    let platforms = Vec::from_iter(lock.platforms.iter().map(Platform::to_string));
    vec![
        ("name", lock.name.clone()),
        ("version", lock.version.clone()),
        ("kubernetes", lock.kubernetes.to_string()),
        ("platforms", platforms.join(",")),
        ("recipe", lock.recipe.clone()),
    ]
}

fn facts(artifact: Artifact) -> Facts {
    let only = ("hosts", artifact.only().to_string());
    match artifact {
        Artifact::Binary(binary) => vec![
            ("version", binary.version.to_string()),
            ("digest", binary.digest.to_string()),
            ("source", binary.source.clone()),
            only,
        ],
        Artifact::Image(image) => vec![
            (
                "version",
                image.tag.clone().unwrap_or_else(|| "untagged".to_owned()),
            ),
            ("digest", image.top().digest.to_string()),
            (
                "source",
                image.from.clone().unwrap_or_else(|| "registry".to_owned()),
            ),
            (
                "layers",
                if image.original_layers {
                    "original"
                } else {
                    "plain"
                }
                .to_owned(),
            ),
            only,
        ],
        Artifact::Addon(addon) => vec![
            (
                "version",
                addon
                    .chart
                    .as_ref()
                    .map_or("manifests".to_owned(), |it| it.version.clone()),
            ),
            ("digest", digest(artifact)),
            ("namespace", addon.namespace().to_owned()),
        ],
        Artifact::Packages(set) => vec![
            ("digest", digest(artifact)),
            ("names", Vec::from_iter(set.names.iter().cloned()).join(",")),
            only,
        ],
        Artifact::File(file) => vec![
            ("digest", digest(artifact)),
            ("mode", file.mode.into()),
            only,
        ],
        Artifact::Hook(hook) => vec![
            ("digest", digest(artifact)),
            ("when", hook.when.name().to_owned()),
            only,
        ],
    }
}

/// Its one file's, or one made from those of all its files.
fn digest(artifact: Artifact) -> String {
    match artifact.pins()[..] {
        [pin] => pin.digest,
        ref pins => Digest::of(pins.iter().map(|pin| pin.digest.hex()).collect::<String>()),
    }
    .to_string()
}

fn package_changes(old: &PackageSet, new: &PackageSet) -> Vec<Change> {
    let names: BTreeSet<_> = old
        .packages
        .iter()
        .chain(&new.packages)
        .map(|it| &it.name)
        .collect();
    let change = |name: &String| {
        let facts = |set: &PackageSet| {
            let package = set.packages.iter().rfind(|it| it.name == *name)?;
            Some(vec![
                ("version", package.version.clone()),
                ("digest", package.file.digest.to_string()),
            ])
        };
        compare(
            &format!("{}/{name}", new.distribution),
            Some(new.platform),
            facts(old),
            facts(new),
        )
    };
    names.into_iter().filter_map(change).collect()
}

/// For entries that claim the same origin, yet differ.
fn summary(artifact: Artifact) -> Facts {
    vec![("contents", Digest::of(format!("{artifact:?}")).to_string())]
}

fn whole(lock: &Lock) -> Facts {
    vec![("contents", Digest::of(format!("{lock:?}")).to_string())]
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match self.change {
            Kind::Added => '+',
            Kind::Removed => '-',
            Kind::Changed => '~',
        };
        write!(f, "{sign} {}", self.name)?;
        self.platform
            .iter()
            .try_for_each(|platform| write!(f, " ({platform})"))?;
        let short = |text: &String| {
            text.parse()
                .map_or_else(|_| text.clone(), |it: Digest| it.short())
        };
        let version = self.fields.iter().find(|field| field.field == "version");
        // A URL that only follows the version says nothing new.
        let follows_version = |old: &str, new: &str| matches!(version, Some(Field { old: Some(a), new: Some(b), .. }) if old.replace(a, b) == new);
        let parts = self
            .fields
            .iter()
            .filter_map(|Field { field, old, new }| match (old, new) {
                (Some(old), Some(new)) if *field == "source" && follows_version(old, new) => None,
                (Some(old), Some(new)) => Some(format!("{field} {} -> {}", short(old), short(new))),
                (Some(value), None) | (None, Some(value))
                    if matches!(*field, "version" | "digest") =>
                {
                    Some(format!("{field} {}", short(value)))
                }
                _ => None,
            });
        write!(f, ": {}", Vec::from_iter(parts).join(", "))
    }
}
