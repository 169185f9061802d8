//! How a running add-on is about to change, for the plan. Of objects it names only the fields, whose values may be secrets.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbundle_addons::{Document, Found, documents};
use kbundle_planner::{
    model::PendingAddon,
    secrets::{Format, Scrubber},
};
use kbundle_protocol::Secret;
use serde_json::{Value, json};

use super::{notes::Release, pruning::objects, rehearsal::Renderer};
use crate::{bundle_source::BundleSource, fleet::Fleet};

/// Of one object.
const FIELDS_SHOWN: usize = 4;

/// Where the add-ons' former shapes are found.
pub struct Past<'a> {
    pub earlier: &'a [BundleSource<'a>],
    /// By add-on.
    pub releases: BTreeMap<&'a str, Release>,
}

pub async fn describe(
    due: &PendingAddon<'_>,
    new: &[Document],
    past: &Past<'_>,
    renderer: &Renderer<'_>,
    fleet: &Fleet<'_>,
) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    let old = match past.releases.get(&*due.addon.name) {
        Some(release) => match release.revisions(false)?.pop() {
            Some(deployed) => {
                let bundled = renderer.texts(&due.addon.values).await?.unwrap_or_default();
                lines = of_values(due, &deployed.config, &bundled);
                Some(documents(&deployed.manifest)?)
            }
            None => None,
        },
        None => {
            let mut ids = fleet
                .hosts
                .iter()
                .filter(|it| it.is_control_plane())
                .filter_map(|it| it.facts.receipt.bundle);
            let running = ids.find_map(|id| past.earlier.iter().find(|it| it.id == id));
            match running.and_then(|it| {
                it.lock
                    .addons
                    .iter()
                    .find(|it| it.name == due.addon.name && it.chart.is_none())
            }) {
                Some(addon) => renderer.manifests(addon).await?,
                None => None,
            }
        }
    };
    if let Some(old) = old {
        lines.extend(
            of_images(&old, new)
                .into_iter()
                .chain(of_objects(due, &old, new)),
        );
    }
    Ok(lines.iter().map(|line| due.values.scrub(line)).collect())
}

fn is_a_hook(object: &Value) -> bool {
    object["metadata"]["annotations"]["helm.sh/hook"].is_string()
}

fn of_images(old: &[Document], new: &[Document]) -> Vec<String> {
    let images = |documents: &[Document]| {
        let lasting = Vec::from_iter(
            documents
                .iter()
                .filter(|it| !it.objects.iter().any(is_a_hook))
                .cloned(),
        );
        let found = Found::among(&lasting, &[]).unwrap_or_default();
        BTreeSet::from_iter(
            found
                .images
                .into_iter()
                .chain(found.mentions)
                .map(|it| it.image),
        )
    };
    let (old, new) = (images(old), images(new));
    let gone = old
        .difference(&new)
        .map(|image| format!("stop using {image}"));
    gone.chain(new.difference(&old).map(|image| format!("use {image}")))
        .collect()
}

/// Those that it drops have lines of their own.
fn of_objects(due: &PendingAddon, old: &[Document], new: &[Document]) -> Vec<String> {
    let old = objects(due, old);
    let line = |(key, object)| match old.get(&key) {
        None if is_a_hook(object) => None,
        // A release does not list the CRDs of its chart's `crds` directory.
        None if due.addon.chart.is_some() && object["kind"] == "CustomResourceDefinition" => None,
        None => Some(format!("add {key}")),
        Some(former) => {
            let mut fields = Vec::from_iter(
                differing(former, object)
                    .into_iter()
                    .map(|path| path.join(".")),
            );
            if fields.len() > FIELDS_SHOWN {
                let more = fields.split_off(FIELDS_SHOWN).len();
                fields.push(format!("and {more} more"));
            }
            (!fields.is_empty()).then(|| format!("change {key}: {}", fields.join(", ")))
        }
    };
    objects(due, new).into_iter().filter_map(line).collect()
}

/// Charts name their secrets as they please, so no text is shown. Nor is a former value, which may have been a secret then.
fn of_values(due: &PendingAddon, old: &Value, bundled: &[String]) -> Vec<String> {
    let parse = |text: &str| kbundle_manifests::yaml::value(text).unwrap_or_default();
    let texts = bundled
        .iter()
        .map(String::as_str)
        .chain(due.values.texts.iter().map(Secret::expose));
    let new = texts
        .map(parse)
        .filter(Value::is_object)
        .fold(json!({}), merged);
    let secrets = due
        .values
        .texts
        .last()
        .map(|it| parse(it.expose()))
        .unwrap_or_default();
    let mut scrubber = Scrubber::default();
    let draft = scrubber.document(Format::Json, new.to_string());
    let shown = parse(&scrubber.finish(&draft));
    let line = |path: Vec<String>| {
        let (name, value) = (path.join("."), at(&shown, &path));
        let is_plain = at(&secrets, &path).is_null() && (value.is_boolean() || value.is_number());
        match value {
            Value::Null => format!("unset the value {name}"),
            value if is_plain => {
                format!("set the value {name} to {value}")
            }
            _ => format!("change the value {name}"),
        }
    };
    differing(old, &new).into_iter().map(line).collect()
}

fn at<'a>(tree: &'a Value, path: &[String]) -> &'a Value {
    path.iter().fold(tree, |tree, key| {
        key.parse()
            .ok()
            .and_then(|place: usize| tree.get(place))
            .unwrap_or(&tree[key])
    })
}

/// As Helm merges its files of values.
fn merged(below: Value, above: Value) -> Value {
    match (below, above) {
        (Value::Object(mut fields), Value::Object(above)) => {
            for (key, value) in above {
                let below = fields.remove(&key).unwrap_or_default();
                fields.insert(key, merged(below, value));
            }
            fields.into()
        }
        (_, above) => above,
    }
}

/// The paths of the fields that differ.
fn differing(old: &Value, new: &Value) -> Vec<Vec<String>> {
    let keys = match (old, new) {
        _ if old == new => return Vec::new(),
        (Value::Object(_) | Value::Null, Value::Object(_)) => {
            let keys = [old, new]
                .into_iter()
                .filter_map(Value::as_object)
                .flat_map(|it| it.keys().cloned());
            Vec::from_iter(BTreeSet::from_iter(keys))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (0..new.len()).map(|place| place.to_string()).collect()
        }
        _ => return vec![Vec::new()],
    };
    let below = |key: String| {
        let key = [key];
        Vec::from_iter(
            differing(at(old, &key), at(new, &key))
                .into_iter()
                .map(|rest| [&key[..], &rest].concat()),
        )
    };
    keys.into_iter().flat_map(below).collect()
}
