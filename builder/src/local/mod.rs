//! Images on disk: an OCI layout, as a directory or a tar, or what `docker save` writes.

mod tree;

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Cursor, Read},
    path::Path,
};

use anyhow::{Context, Result, bail};
use kbundle_bundles::{
    Blob, Descriptor, Digest, Platform,
    oci::{self, Link},
};
use kbundle_manifests::manifest::ImageName;
use serde::Deserialize;

use self::tree::Tree;
use crate::compression::Compression;

/// One image of a layout or an archive.
pub struct LocalImages {
    tree: Tree,
    /// Its index or manifest.
    pub top: Descriptor,
    /// In Docker's older format, blobs have arbitrary names and there is no manifest.
    paths: HashMap<Digest, String>,
    made_manifest: Option<Vec<u8>>,
}

impl LocalImages {
    pub fn open(
        path: &Path,
        name: &ImageName,
        platform: Platform,
        scratch: impl FnOnce() -> io::Result<File>,
    ) -> Result<Self> {
        let tree = Tree::open(path, scratch)?;
        if tree.has("index.json") {
            let index: oci::Index = parse(&tree, "index.json")?;
            let top = choose_in_layout(&index.manifests, name, platform)?.descriptor();
            Ok(Self {
                tree,
                top,
                paths: HashMap::new(),
                made_manifest: None,
            })
        } else if tree.has("manifest.json") {
            Self::from_docker_archive(tree, name)
        } else {
            bail!(
                "it has neither the index.json of an OCI layout nor the manifest.json of `docker save`"
            )
        }
    }

    pub fn reader(&self, digest: Digest) -> Result<Box<dyn Read>> {
        match (&self.made_manifest, self.paths.get(&digest)) {
            (Some(manifest), _) if digest == self.top.digest => {
                Ok(Box::new(Cursor::new(manifest.clone())))
            }
            (_, Some(path)) => self.tree.reader(path),
            _ => self.tree.reader(&format!("blobs/sha256/{}", digest.hex())),
        }
    }

    fn from_docker_archive(tree: Tree, name: &ImageName) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            repo_tags: Option<Vec<String>>,
            layers: Vec<String>,
        }
        let saved: Vec<Saved> = parse(&tree, "manifest.json")?;
        let tags = |image: &Saved| image.repo_tags.clone().unwrap_or_default();
        let named = saved
            .iter()
            .find(|it| tags(it).iter().any(|tag| is_name_of(tag, name)));
        let image = match (named, saved.as_slice()) {
            (Some(image), _) | (None, [image]) => image,
            _ => return Err(lacks(name, saved.iter().flat_map(tags))),
        };

        let mut paths = HashMap::new();
        let mut describe = |path: &String, media_type: String| -> Result<Descriptor> {
            let Blob { digest, size } = Blob::of_reader(tree.reader(path)?)?;
            paths.insert(digest, path.clone());
            Ok(Descriptor {
                media_type,
                size,
                digest,
            })
        };
        let config = describe(&image.config, oci::CONFIG.to_owned())?;
        let mut layers = Vec::new();
        for path in &image.layers {
            let mut magic = Vec::new();
            tree.reader(path)?.take(4).read_to_end(&mut magic)?;
            let suffix = match Compression::of(&magic) {
                Compression::Gzip => "+gzip",
                Compression::Zstd => "+zstd",
                Compression::None => "",
            };
            layers.push(describe(path, format!("{}{suffix}", oci::PLAIN_LAYER))?);
        }
        let manifest = oci::manifest_of(&config, layers.into_iter());
        let Blob { digest, size } = Blob::of(&manifest);
        let top = Descriptor {
            media_type: oci::MANIFEST.to_owned(),
            size,
            digest,
        };
        Ok(Self {
            tree,
            top,
            paths,
            made_manifest: Some(manifest),
        })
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

fn is_name_of(text: &str, name: &ImageName) -> bool {
    text.parse::<ImageName>()
        .is_ok_and(|it| it.collides_with(name))
}

/// By digest, by full name, or by a bare tag; a layout of one image needs none of them.
fn choose_in_layout<'a>(
    links: &'a [Link],
    name: &ImageName,
    platform: Platform,
) -> Result<&'a Link> {
    let is_one_image = links
        .iter()
        .all(|link| names_in(link).eq(names_in(&links[0])));
    let rules: [&dyn Fn(&Link) -> bool; 4] = [
        &|link| Some(link.digest) == name.digest,
        &|link| names_in(link).any(|text| is_name_of(text, name)),
        &|link| {
            names_in(link)
                .next()
                .is_some_and(|text| Some(text) == name.tag.as_deref())
        },
        &|_| is_one_image,
    ];
    for rule in rules {
        let matching: Vec<_> = links.iter().filter(|link| rule(link)).collect();
        let suits = |link: &&Link| link.platform.as_ref().is_none_or(|it| it.suits(platform));
        match Vec::from_iter(matching.iter().copied().filter(suits)).as_slice() {
            [link] => return Ok(link),
            [] if matching.is_empty() => {}
            [] => bail!("it has no {platform}"),
            _ => bail!("several of its images could be meant; name one by digest"),
        }
    }
    Err(lacks(
        name,
        links
            .iter()
            .filter_map(|link| names_in(link).next().map(str::to_owned)),
    ))
}

fn lacks(name: &ImageName, present: impl Iterator<Item = String>) -> anyhow::Error {
    anyhow::anyhow!(
        "it does not hold {name}; it holds: {}",
        Vec::from_iter(present.take(20)).join(", ")
    )
}
