//! Which images a layout or an archive holds, read once for all of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, bail};
use kbundle_bundles::{
    Blob, Digest, Platform,
    oci::{self, Link},
};
use kbundle_manifests::manifest::ImageName;
use serde::Deserialize;

use super::tree::Tree;

pub struct Layout {
    pub tree: Tree,
    pub listing: Listing,
    hashed: Mutex<HashMap<String, Blob>>,
}

pub enum Listing {
    Oci(Catalogue<Link>),
    /// Docker's older format.
    Docker(Catalogue<Saved>),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    repo_tags: Option<Vec<String>>,
    pub layers: Vec<String>,
}

pub struct Catalogue<T> {
    entries: Vec<T>,
    positions: BTreeMap<Key, BTreeSet<usize>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Digest(Digest),
    Name(ImageName),
    BareTag(String),
}

impl Layout {
    pub fn read(tree: Tree) -> Result<Self> {
        let listing = if tree.has("index.json") {
            let mut index: oci::Index = parse(&tree, "index.json")?;
            // Docker lists attestations beside their image.
            index
                .manifests
                .retain(|it| it.annotation("io.containerd.manifest.subject").is_none());
            Listing::Oci(Catalogue::of(index.manifests, |link| {
                let tag = names_in(link).next().map(|text| Key::BareTag(text.into()));
                let names = names_in(link).filter_map(name_key);
                names.chain(tag).chain([Key::Digest(link.digest)]).collect()
            }))
        } else if tree.has("manifest.json") {
            Listing::Docker(Catalogue::of(
                parse(&tree, "manifest.json")?,
                |image: &Saved| image.tags().filter_map(name_key).collect(),
            ))
        } else {
            bail!(
                "it has neither the index.json of an OCI layout nor the manifest.json of `docker save`"
            )
        };
        Ok(Self {
            tree,
            listing,
            hashed: Mutex::default(),
        })
    }

    /// Hashes a file, once however many images share it.
    pub fn blob(&self, path: &str) -> Result<Blob> {
        let hashed = || self.hashed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&blob) = hashed().get(path) {
            return Ok(blob);
        }
        let blob = Blob::of_reader(self.tree.reader(path)?)?;
        hashed().insert(path.into(), blob);
        Ok(blob)
    }
}

impl Listing {
    pub fn names(&self) -> BTreeSet<Option<ImageName>> {
        // A layout's `ref.name` is often only a tag.
        let full = |text: &str| text.parse().ok().filter(|_| text.contains([':', '/']));
        match self {
            Self::Oci(links) => links
                .entries
                .iter()
                .map(|link| names_in(link).find_map(full))
                .collect(),
            Self::Docker(saved) => {
                let untagged = saved
                    .entries
                    .iter()
                    .filter(|it| it.tags().next().is_none())
                    .map(|_| None);
                saved
                    .entries
                    .iter()
                    .flat_map(Saved::tags)
                    .map(full)
                    .chain(untagged)
                    .collect()
            }
        }
    }
}

impl<T> Catalogue<T> {
    fn of(entries: Vec<T>, keys: impl Fn(&T) -> Vec<Key>) -> Self {
        let mut positions = BTreeMap::<_, BTreeSet<_>>::new();
        for (position, entry) in entries.iter().enumerate() {
            for key in keys(entry) {
                positions.entry(key).or_default().insert(position);
            }
        }
        Self { entries, positions }
    }

    fn find(&self, key: &Key) -> Option<Vec<&T>> {
        let positions = self.positions.get(key)?;
        Some(positions.iter().map(|&at| &self.entries[at]).collect())
    }
}

impl Catalogue<Link> {
    /// By digest, by full name, or by a bare tag; a layout of one image needs none of them.
    pub fn choose(&self, name: &ImageName, platform: Platform) -> Result<&Link> {
        let links = &self.entries;
        let keys = [
            name.digest.map(Key::Digest),
            Some(Key::Name(name.identity())),
            name.tag.clone().map(Key::BareTag),
        ];
        let only_image = || {
            let first = links.first()?;
            let is_one = links.iter().all(|link| names_in(link).eq(names_in(first)));
            is_one.then(|| links.iter().collect())
        };
        let named = keys.iter().flatten().find_map(|key| self.find(key));
        let Some(mut matching) = named.or_else(only_image) else {
            return Err(lacks(
                name,
                links.iter().filter_map(|link| names_in(link).next()),
            ));
        };
        matching.retain(|link| link.platform.as_ref().is_none_or(|it| it.suits(platform)));
        match matching[..] {
            [link] => Ok(link),
            [] => bail!("it has no {platform}"),
            _ => bail!("several of its images could be meant; name one by digest"),
        }
    }
}

impl Catalogue<Saved> {
    pub fn choose(&self, name: &ImageName) -> Result<&Saved> {
        match (
            self.find(&Key::Name(name.identity())).as_deref(),
            &self.entries[..],
        ) {
            (Some(&[image, ..]), _) | (None, [image]) => Ok(image),
            _ => Err(lacks(name, self.entries.iter().flat_map(Saved::tags))),
        }
    }
}

impl Saved {
    fn tags(&self) -> impl Iterator<Item = &str> {
        self.repo_tags.iter().flatten().map(String::as_str)
    }
}

fn parse<T: serde::de::DeserializeOwned>(tree: &Tree, name: &str) -> Result<T> {
    serde_json::from_slice(&tree.document(name)?).with_context(|| format!("its {name} is invalid"))
}

fn names_in(link: &Link) -> impl Iterator<Item = &str> {
    let keys = [
        "io.containerd.image.name",
        "org.opencontainers.image.ref.name",
    ];
    keys.into_iter().filter_map(|key| link.annotation(key))
}

fn name_key(text: &str) -> Option<Key> {
    Some(Key::Name(text.parse::<ImageName>().ok()?.identity()))
}

fn lacks<'a>(name: &ImageName, present: impl Iterator<Item = &'a str>) -> anyhow::Error {
    let present = Vec::from_iter(present.take(20)).join(", ");
    anyhow::anyhow!("it does not hold {name}; it holds: {present}")
}
