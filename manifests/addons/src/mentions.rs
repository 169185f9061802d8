//! Guesses at images outside pod templates: in arguments, variables, ConfigMaps and custom resources.
//!
//! A wrong guess costs a line in `exclude-images`, and a missed one a failure in the air gap.

use std::collections::BTreeSet;

use kbundle_manifests::manifest::ImageName;
use serde_json::{Map, Value};

use crate::ObjectName;

/// How much the name of a key, flag or variable says that its value is an image.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Hint {
    None,
    /// Such as `images` or `RELATED_IMAGE_DB`.
    Likely,
    /// Such as `image` or `--engine-image`.
    Certain,
}

impl Hint {
    fn of(name: &str) -> Self {
        let name = name.trim_end_matches(':').to_ascii_lowercase();
        match name.ends_with("image") {
            true => Self::Certain,
            _ if name.contains("image")
                && !["pull", "path", "dir", "tag"]
                    .iter()
                    .any(|it| name.contains(it)) =>
            {
                Self::Likely
            }
            _ => Self::None,
        }
    }
}

#[derive(Default)]
pub struct Mentions {
    pub images: BTreeSet<String>,
    /// Those that stand beside a pull policy, or could, with that policy.
    pub policies: Vec<(String, Option<String>)>,
}

pub fn in_object(object: &Value) -> Mentions {
    let (mut found, name) = (Mentions::default(), ObjectName::of(object));
    match &*name.kind {
        // What is found gets printed and locked.
        "Secret" => {}
        _ if name.is_definition() => in_defaults(object, "", &mut found),
        _ => in_value(object, Hint::None, &mut found),
    }
    found
}

/// The rest of a schema is prose and examples.
fn in_defaults(schema: &Value, property: &str, found: &mut Mentions) {
    match schema {
        Value::Array(items) => items
            .iter()
            .for_each(|item| in_defaults(item, property, found)),
        Value::Object(fields) => {
            for (key, inner) in fields {
                match &**key {
                    "default" if inner.get("type").is_none() => {
                        in_value(inner, Hint::of(property), found)
                    }
                    _ => in_defaults(inner, key, found),
                }
            }
        }
        _ => {}
    }
}

fn in_value(value: &Value, hint: Hint, found: &mut Mentions) {
    match value {
        Value::String(text) => in_text(text, hint, found),
        Value::Array(items) => {
            let mut own = hint;
            for item in items {
                in_value(item, own, found);
                let flag = item
                    .as_str()
                    .filter(|it| it.starts_with('-') && !it.contains('='));
                own = flag.map_or(hint, Hint::of);
            }
        }
        Value::Object(fields) => {
            let whole = joined(fields, hint).and_then(|name| candidate(&name, Hint::Likely));
            for (key, inner) in fields {
                let hint = match (&**key, fields.get("name").and_then(Value::as_str)) {
                    ("metadata", _) => continue,
                    ("image" | "repository" | "registry", _) if whole.is_some() => continue,
                    ("value", Some(variable)) => Hint::of(variable),
                    ("repository" | "name", _) | (_, None)
                        if hint != Hint::None && Hint::of(key) == Hint::None =>
                    {
                        Hint::Likely
                    }
                    _ => Hint::of(key),
                };
                in_value(inner, hint, found);
            }
            let own = whole
                .clone()
                .or_else(|| candidate(fields.get("image")?.as_str()?, Hint::Certain));
            let policy = ["imagePullPolicy", "pullPolicy"]
                .into_iter()
                .find_map(|key| fields.get(key)?.as_str());
            found
                .policies
                .extend(own.map(|image| (image, policy.map(str::to_owned))));
            found.images.extend(whole);
        }
        _ => {}
    }
}

/// An image that is spread over several keys, as in `{repository: …, tag: …}`.
fn joined(fields: &Map<String, Value>, hint: Hint) -> Option<String> {
    let text = |key| match fields.get(key)? {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    };
    let tag = text("tag").or(text("version"))?;
    let last = text("image")
        .or(text("name").filter(|_| hint != Hint::None && text("repository").is_none()));
    let path: Vec<_> = [text("registry"), text("repository"), last]
        .into_iter()
        .flatten()
        .collect();
    let is_image = hint != Hint::None || text("image").is_some() || text("tag").is_some();
    let separator = if tag.starts_with("sha256:") { '@' } else { ':' };
    Some(path.join("/"))
        .filter(|path| is_image && is_bare(path))
        .map(|path| format!("{path}{separator}{tag}"))
}

fn in_text(text: &str, hint: Hint, found: &mut Mentions) {
    let is_document = text.trim_end().contains('\n') || text.starts_with('{');
    if is_document && let Ok(inner @ Value::Object(_)) = yaml_serde::from_str(text) {
        return in_value(&inner, Hint::None, found);
    }
    for line in text.lines() {
        let mut own = if is_document && hint == Hint::Certain {
            Hint::Likely
        } else {
            hint
        };
        for word in line
            .split(|c: char| c.is_whitespace() || "\"'=,;()[]{}<>`".contains(c))
            .filter(|it| !it.is_empty())
        {
            found.images.extend(candidate(word, own));
            // In prose, any word may follow "image".
            own = match (Hint::of(word), hint) {
                (Hint::None, Hint::None) => Hint::None,
                (Hint::Certain, _) if word.contains(['-', '_', ':']) => Hint::Certain,
                _ => Hint::Likely,
            };
        }
    }
}

fn candidate(word: &str, hint: Hint) -> Option<String> {
    let word = word.trim_start_matches("docker://");
    let name: ImageName = word.parse().ok()?;
    let (first, _) = word.split_once('/').unwrap_or_default();
    // Labels and taints have a domain and a slash too.
    let is_label = first.ends_with("kubernetes.io")
        || name
            .tag
            .as_deref()
            .is_some_and(|tag| tag.ends_with("NoSchedule") || tag == "NoExecute");
    let is_image = match (word.contains('/'), is_bare(word)) {
        _ if is_label || !word.contains(|c: char| c.is_ascii_alphabetic()) => false,
        (true, false) => true,
        (false, true) => {
            hint == Hint::Certain && !matches!(word, "true" | "false" | "auto" | "none")
        }
        _ => hint != Hint::None,
    };
    is_image.then(|| {
        if is_bare(word) && hint != Hint::Certain {
            name.repository.clone()
        } else {
            name.to_string()
        }
    })
}

/// Whether an image's name has neither a tag nor a digest.
pub fn is_bare(name: &str) -> bool {
    !name
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .contains([':', '@'])
}
