//! Guesses at images outside pod templates: in arguments, variables, ConfigMaps and custom resources.
//!
//! A wrong guess costs a line in `exclude-images`, and a missed one a failure in the air gap.

use std::collections::BTreeSet;

use kbundle_manifests::{
    manifest::ImageName,
    yaml::{self, Budget},
};
use serde_json::Value;

use crate::ObjectName;

/// How many texts within texts are read as YAML. Deeper ones are searched word by word.
const NESTED_TEXTS: usize = 4;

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
    /// Those given as `{repository, image, version}`, as the operators of drivers take them.
    pub drivers: BTreeSet<String>,
    /// Those that stand beside a pull policy, or could, with that policy.
    pub policies: Vec<(String, Option<String>)>,
    /// The registry and the tag that the tables around this place give to all their images.
    shared: Option<(String, String)>,
    /// The texts that lie around this place.
    depth: usize,
    budget: Budget,
    excess: Option<yaml::Error>,
}

/// `budget` is for the YAML inside the object's texts.
pub fn in_object(object: &Value, budget: &mut Budget) -> Result<Mentions, yaml::Error> {
    let (mut found, name) = (Mentions::default(), ObjectName::of(object));
    std::mem::swap(budget, &mut found.budget);
    match &*name.kind {
        // What is found gets printed and locked.
        "Secret" => {}
        _ if name.is_definition() => in_defaults(object, "", &mut found),
        _ => in_value(object, Hint::None, &mut found),
    }
    std::mem::swap(budget, &mut found.budget);
    found.excess.take().map_or(Ok(found), Err)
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
                        // The tag of such a default is usually a property of its own.
                        let is_repository = inner.as_str().is_some_and(|it| it.contains('/'));
                        let hint = Hint::of(property);
                        in_value(
                            inner,
                            if is_repository && hint == Hint::Certain {
                                Hint::Likely
                            } else {
                                hint
                            },
                            found,
                        )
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
        Value::Object(fields) if fields.contains_key("image") && value["enabled"] == false => {}
        Value::Object(fields) => {
            let outer = found.shared.clone();
            found.shared = shared(value).or(shared(&value["global"])).or(outer.clone());
            let whole = joined(value, hint, found.shared.as_ref())
                .and_then(|name| candidate(&name, Hint::Likely));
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
            match ["repository", "image", "version"]
                .iter()
                .all(|key| fields.contains_key(*key))
            {
                true => found.drivers.extend(whole),
                false => found.images.extend(whole),
            }
            found.shared = outer;
        }
        _ => {}
    }
}

fn field(table: &Value, key: &str) -> Option<String> {
    match &table[key] {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// As in Istio's `{hub: …, tag: …, variant: …}`.
fn shared(table: &Value) -> Option<(String, String)> {
    let variant = field(table, "variant").map(|it| format!("-{it}"));
    Some((
        field(table, "hub")?,
        field(table, "tag")? + &variant.unwrap_or_default(),
    ))
}

/// An image that is spread over several keys, as in `{repository: …, tag: …}`.
fn joined(table: &Value, hint: Hint, shared: Option<&(String, String)>) -> Option<String> {
    let text = |key| field(table, key);
    if let Some((hub, tag)) = shared.filter(|_| text("registry").or(text("repository")).is_none())
        && let Some(image) = text("image").filter(|it| !it.contains(['/', ':']))
    {
        let own = text("tag").filter(|_| text("hub").is_none());
        return Some(format!(
            "{}/{image}:{}",
            text("hub").as_ref().unwrap_or(hub),
            own.as_ref().unwrap_or(tag)
        ));
    }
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
    if found.excess.is_some() {
        return;
    } else if is_document && found.depth < NESTED_TEXTS {
        match found.budget.value(text) {
            Ok(inner @ Value::Object(_)) => {
                found.depth += 1;
                in_value(&inner, Hint::None, found);
                found.depth -= 1;
                return;
            }
            Err(excess @ yaml::Error::TooLarge) => {
                found.excess = Some(excess);
                return;
            }
            // It need not be YAML at all.
            _ => {}
        }
    }
    let (text, actions) = without_actions(text);
    found
        .images
        .extend(words(&actions).filter_map(|word| candidate(word, Hint::None)));
    for line in text.lines() {
        let mut own = if is_document && hint == Hint::Certain {
            Hint::Likely
        } else {
            hint
        };
        for word in words(line) {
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

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || "\"'=,;()[]{}<>`".contains(c))
        .filter(|it| !it.is_empty())
}

/// A template's text with `$`, which no image's name has, for each `{{ … }}` that prints; and what was inside those.
fn without_actions(mut rest: &str) -> (String, String) {
    let (mut text, mut actions) = (String::new(), String::new());
    while let Some((before, after)) = rest.split_once("{{")
        && let Some((action, after)) = after.split_once("}}")
    {
        let is_control = words(action.trim_start_matches('-'))
            .next()
            .is_some_and(|it| ["if", "else", "end", "range", "with"].contains(&it));
        text.extend([before, if is_control { " " } else { "$" }]);
        actions.extend([action, " "]);
        rest = after;
    }
    (text + rest, actions)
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
