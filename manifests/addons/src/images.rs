//! Finds the images that objects run or mention.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use kbundle_bundles::{ImageReference, printable};
use kbundle_manifests::manifest::ImageName;
use serde_json::Value;

use crate::{
    Document, ObjectName,
    mentions::{self, is_bare},
};

const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];

/// Each name once, normalised, with the first place that has it.
#[derive(Debug, Default)]
pub struct Found {
    /// In pod templates.
    pub images: Vec<ImageReference>,
    /// Anywhere else. One that may be only part of a name has no tag.
    pub mentions: Vec<ImageReference>,
    pub pulls: BTreeSet<Pull>,
}

/// A container that asks a registry for its image even when the node has it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pull {
    pub place: String,
    pub why: String,
}

impl Pull {
    fn of(image: &str, policy: Option<&str>, place: &str) -> Option<Self> {
        let why = match policy {
            Some("Always") => format!("{image} has imagePullPolicy: Always"),
            None if image.split('@').next()?.ends_with(":latest") => {
                format!("{image} is tagged latest, which means imagePullPolicy: Always")
            }
            _ => return None,
        };
        Some(Self {
            place: place.to_owned(),
            why,
        })
    }
}

impl Found {
    /// Leaves out the images that are `excluded`.
    pub fn among(documents: &[Document], excluded: &[String]) -> Result<Self> {
        let (mut images, mut mentioned, mut pulls) =
            (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
        let is_excluded = |name: &str| excluded.iter().any(|entry| names_image(entry, name));
        let mut budget = kbundle_manifests::yaml::Budget::default();
        for object in documents.iter().flat_map(|document| &document.objects) {
            let (mut object, name) = (object.clone(), ObjectName::of(object));
            let place: String = printable(&name.to_string())
                .replace(['\n', '\t'], " ")
                .chars()
                .take(300)
                .collect();
            let mut uses = Vec::new();
            if !name.is_definition() {
                take_images(&mut object, &mut uses);
            }
            for (text, policy) in uses {
                let image: ImageName = text
                    .trim()
                    .parse()
                    .map_err(|problem| anyhow!("{place} runs {text:?}: {problem}"))?;
                if is_excluded(&image.to_string()) {
                    continue;
                }
                pulls.extend(Pull::of(&image.to_string(), policy.as_deref(), &place));
                images
                    .entry(image.to_string())
                    .or_insert((place.clone(), false));
            }
            let mentions = mentions::in_object(&object, &mut budget)
                .map_err(|excess| anyhow!("in a text of {place}: {excess}"))?;
            let policies = mentions
                .policies
                .iter()
                .filter(|(image, _)| !is_excluded(image));
            pulls.extend(
                policies.filter_map(|(image, policy)| Pull::of(image, policy.as_deref(), &place)),
            );
            for (names, os_suffix) in [(mentions.images, false), (mentions.drivers, true)] {
                for image in names.into_iter().filter(|it| !is_excluded(it)) {
                    mentioned.entry(image).or_insert((place.clone(), true)).1 &= os_suffix;
                }
            }
        }
        let whole = mentioned.keys().filter(|it| !is_bare(it));
        let stems = whole.flat_map(|it| {
            it.match_indices([':', '@'])
                .map(|(at, _)| it[..at].to_owned())
        });
        let stems = std::collections::HashSet::<_>::from_iter(stems);
        let is_part = |name: &str| is_bare(name) && stems.contains(name);
        mentioned.retain(|image, _| !images.contains_key(image) && !is_part(image));
        let list = |found: BTreeMap<_, _>| {
            found
                .into_iter()
                .map(|(image, (place, os_suffix))| ImageReference {
                    image,
                    place,
                    os_suffix,
                })
                .collect()
        };
        Ok(Self {
            images: list(images),
            mentions: list(mentioned),
            pulls,
        })
    }
}

/// Removes the images of all pod templates, wherever a kind keeps those, and notes each with its pull policy.
fn take_images(value: &mut Value, uses: &mut Vec<(String, Option<String>)>) {
    let mut take = |holder: &mut Value, name: &str, policy: &str| {
        let policy = holder[policy]
            .as_str()
            .filter(|it| !it.is_empty())
            .map(str::to_owned);
        // A webhook fills in an image that is left empty, or named `auto`.
        if let Some(Value::String(image)) = holder
            .get_mut(name)
            .filter(|it| it.is_string())
            .map(Value::take)
            && !matches!(&*image, "" | "auto")
        {
            uses.push((image, policy));
        }
    };
    for key in CONTAINER_LISTS {
        for container in value
            .get_mut(key)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
        {
            take(container, "image", "imagePullPolicy");
        }
    }
    for volume in value
        .get_mut("volumes")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        volume
            .get_mut("image")
            .into_iter()
            .for_each(|image| take(image, "reference", "pullPolicy"));
    }
    match value {
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|inner| take_images(inner, uses)),
        Value::Array(items) => items.iter_mut().for_each(|inner| take_images(inner, uses)),
        _ => {}
    }
}

/// Whether `name` stands for `image`. Without a tag it stands for all in its repository, and for all below that.
pub fn names_image(name: &str, image: &str) -> bool {
    let (Ok(named), Ok(found)) = (name.parse::<ImageName>(), image.parse::<ImageName>()) else {
        return false;
    };
    match named.digest {
        _ if is_bare(name) => {
            format!("{}/", found.repository).starts_with(&format!("{}/", named.repository))
        }
        Some(digest) => named.repository == found.repository && found.digest == Some(digest),
        None => named.repository == found.repository && named.tag == found.tag,
    }
}

/// Whether `image` is the one that was sighted.
pub fn answers(sighting: &ImageReference, image: &str) -> bool {
    const SYSTEMS: [&str; 9] = [
        "amzn", "centos", "debian", "flatcar", "rhcos", "rhel", "rocky", "sles", "ubuntu",
    ];
    let ending = image
        .strip_prefix(&sighting.image)
        .and_then(|it| it.strip_prefix('-'))
        .filter(|_| sighting.os_suffix);
    names_image(&sighting.image, image)
        || ending.is_some_and(|ending| SYSTEMS.iter().any(|it| ending.starts_with(it)))
}
