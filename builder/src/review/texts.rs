//! The texts that differ between two locks: add-ons' objects, values and charts, files and hooks.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;
use kbundle_addons::{Document, documents};
use kbundle_bundles::{Artifact, Blob, Bundle, Digest, Lock, Pinned, limits};
use kbundle_manifests::Source;

use crate::{fetch::chart, store::Store};

pub struct TextChange {
    pub name: String,
    /// The old text and the new, each empty where there is none; or why they are not shown.
    pub sides: Result<[String; 2], &'static str>,
}

#[derive(PartialEq)]
enum Content {
    Text(String),
    Withheld(Digest, &'static str),
}

type Blobs = HashMap<Blob, Vec<u8>>;
type Parts = BTreeMap<String, Content>;

/// For the artifacts that both locks have, and for new files and hooks. Their content is taken from `bundles`, or else from `store`.
pub fn text_changes(
    old: &Lock,
    new: &Lock,
    bundles: &[&Bundle],
    store: Option<&Store>,
) -> Result<Vec<TextChange>> {
    let has_texts = |it: &Artifact| {
        matches!(
            it,
            Artifact::Addon(_) | Artifact::File(_) | Artifact::Hook(_)
        )
    };
    let successor = |before: Artifact| {
        let alike = || {
            new.artifacts()
                .filter(|it| it.kind() == before.kind() && it.name() == before.name())
        };
        alike()
            .find(|it| it.only() == before.only())
            .or(alike().next())
    };
    let pairs = old
        .artifacts()
        .filter(has_texts)
        .filter_map(|before| Some([before, successor(before)?]));
    let pairs = Vec::from_iter(pairs.filter(|[before, after]| before.blobs() != after.blobs()));
    let is_new = |after: &Artifact| {
        matches!(after, Artifact::File(_) | Artifact::Hook(_))
            && !old.artifacts().any(|it| {
                it.kind() == after.kind()
                    && it.name() == after.name()
                    && successor(it) == Some(*after)
            })
    };
    let added = Vec::from_iter(new.artifacts().filter(is_new));
    let wanted = pairs
        .iter()
        .flatten()
        .chain(&added)
        .flat_map(|it| it.blobs())
        .filter(|it| it.size <= limits::TEXT);
    let blobs = read(&wanted.collect(), bundles, store)?;

    let mut changes = Vec::new();
    for pair in pairs {
        let pins = pair.map(|it| it.pins());
        let is_shared = |pin: &Pinned| {
            pins.iter()
                .all(|side| side.iter().any(|it| it.digest == pin.digest))
        };
        let sides = pair.map(|it| contents(it, &blobs, is_shared));
        changes.extend(compare(pair[0].name(), sides));
    }
    for artifact in added {
        let sides = [Some(Parts::new()), contents(artifact, &blobs, |_| false)];
        changes.extend(compare(artifact.name(), sides));
    }
    Ok(changes)
}

fn compare(owner: String, sides: [Option<Parts>; 2]) -> Vec<TextChange> {
    let [Some(mut before), Some(mut after)] = sides else {
        return vec![TextChange {
            name: owner,
            sides: Err("it is too large, or one side is not at hand"),
        }];
    };
    let mut changes = Vec::new();
    for part in BTreeSet::from_iter(before.keys().chain(after.keys()).cloned()) {
        let name = if part.is_empty() {
            owner.clone()
        } else {
            format!("{owner}: {part}")
        };
        let sides = match [&mut before, &mut after]
            .map(|it| it.remove(&part).unwrap_or(Content::Text(String::new())))
        {
            [old, new] if old == new => continue,
            [Content::Text(old), Content::Text(new)] => Ok([old, new]),
            [Content::Withheld(_, why), _] | [_, Content::Withheld(_, why)] => Err(why),
        };
        changes.push(TextChange { name, sides });
    }
    changes
}

fn read(wanted: &BTreeSet<Blob>, bundles: &[&Bundle], store: Option<&Store>) -> Result<Blobs> {
    let found = Mutex::new(Blobs::new());
    let keep = |blob: &Blob, bytes| {
        found
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(*blob, bytes);
        Ok(())
    };
    for bundle in bundles.iter().filter(|_| !wanted.is_empty()) {
        bundle.unpack(
            |blob| wanted.contains(blob),
            |_| Ok(Vec::new()),
            keep,
            |_| {},
        )?;
    }
    for (store, blob) in store
        .into_iter()
        .flat_map(|store| wanted.iter().map(move |it| (store, it)))
    {
        let is_found = found
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .contains_key(blob);
        if !is_found && store.has(*blob) {
            keep(blob, fs::read(store.path(blob.digest))?)?;
        }
    }
    Ok(found.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// An artifact's parts by name, apart from the files that are `shared` with the other side.
fn contents(
    artifact: Artifact,
    blobs: &Blobs,
    is_shared: impl Fn(&Pinned) -> bool,
) -> Option<Parts> {
    let mut parts = BTreeMap::new();
    for pin in artifact.pins().into_iter().filter(|it| !is_shared(it)) {
        let bytes = blobs.get(&pin.blob())?;
        match artifact {
            Artifact::File(file) if file.mode.0 & 0o004 == 0 => {
                parts.insert(
                    String::new(),
                    Content::Withheld(pin.digest, "its mode keeps it private"),
                );
            }
            Artifact::Addon(addon) if addon.chart.as_ref().is_some_and(|it| it.archive == *pin) => {
                let members = chart::members(&bytes[..]).ok()?.into_iter();
                parts.extend(members.map(|(path, bytes)| {
                    (format!("chart/{path}"), Content::of_chart_member(&bytes))
                }));
            }
            Artifact::Addon(addon) if addon.chart.is_some() => {
                let place = addon.values.iter().position(|it| it == pin)? + 1;
                parts.insert(format!("values {place}"), Content::of(bytes));
            }
            Artifact::Addon(_) => {
                parts.extend(documents(&text(bytes)?).ok()?.into_iter().map(object))
            }
            _ => _ = parts.insert(String::new(), Content::of(bytes)),
        }
    }
    Some(parts)
}

fn object(document: Document) -> (String, Content) {
    let name = |it: kbundle_addons::ObjectName| match &it.namespace {
        Some(namespace) => format!("{it} in {namespace}"),
        None => it.to_string(),
    };
    let names = Vec::from_iter(document.names().map(name)).join(", ");
    let is_secret = document.names().any(|it| it.kind == "Secret");
    match is_secret {
        true => (
            names,
            Content::Withheld(Digest::of(&document.text), "it is a Secret"),
        ),
        false => (names, Content::Text(document.text)),
    }
}

fn text(bytes: &[u8]) -> Option<String> {
    let source = Source::from_bytes("".as_ref(), bytes).ok()?;
    Some(source.text().to_owned())
}

impl Content {
    fn of_chart_member(bytes: &[u8]) -> Self {
        let is_secret = |line: &str| line.replace(['"', '\'', ' ', ','], "") == "kind:Secret";
        match Self::of(bytes) {
            Self::Text(text) if text.lines().any(is_secret) => {
                Self::Withheld(Digest::of(bytes), "it makes a Secret")
            }
            other => other,
        }
    }

    fn of(bytes: &[u8]) -> Self {
        text(bytes).map_or(
            Self::Withheld(Digest::of(bytes), "it is no text"),
            Self::Text,
        )
    }
}
