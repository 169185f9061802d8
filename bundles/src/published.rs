//! A bundle's images as a registry or an OCI layout holds them.

use std::collections::BTreeMap;

use crate::{
    Blob, Descriptor, Image,
    oci::{self, Link},
};

/// An index or a manifest.
#[derive(Clone)]
pub struct Document {
    pub descriptor: Descriptor,
    /// Absent for one of upstream's, which is a blob of the bundle.
    pub made: Option<Vec<u8>>,
}

/// One name, with every platform that the bundle has for it.
pub struct Published<'a> {
    pub name: String,
    pub platforms: Vec<&'a Image>,
}

impl Document {
    fn made(media_type: &str, bytes: Vec<u8>) -> Self {
        let Blob { digest, size } = Blob::of(&bytes);
        let descriptor = Descriptor {
            media_type: media_type.to_owned(),
            size,
            digest,
        };
        Self {
            descriptor,
            made: Some(bytes),
        }
    }

    pub fn upstream(descriptor: &Descriptor) -> Self {
        Self {
            descriptor: descriptor.clone(),
            made: None,
        }
    }

    /// Upstream's manifest if the bundle has the layers that it names, else one of plain layers.
    pub fn manifest(image: &Image) -> Self {
        let upstream = image.layers.iter().map(|layer| layer.upstream.digest);
        match upstream.eq(image.carried_layers().map(|layer| layer.digest)) {
            true => Self::upstream(&image.manifest),
            false => Self::made(
                oci::MANIFEST,
                oci::manifest_of(&image.config, image.carried_layers()),
            ),
        }
    }
}

impl<'a> Published<'a> {
    pub fn all(images: impl IntoIterator<Item = &'a Image>) -> Vec<Self> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for image in images {
            by_name.entry(image.name()).or_default().push(image);
        }
        by_name
            .into_iter()
            .map(|(name, platforms)| Self { name, platforms })
            .collect()
    }

    pub fn first(&self) -> &'a Image {
        self.platforms[0]
    }

    /// The configs and layers.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.platforms.iter().flat_map(|image| {
            image
                .carried_layers()
                .map(|layer| layer.blob())
                .chain([image.config.blob()])
        })
    }

    pub fn manifests(&self) -> impl Iterator<Item = Document> {
        self.platforms.iter().map(|image| Document::manifest(image))
    }

    /// Upstream's index, if it lists the very manifests that the bundle can serve.
    /// It usually lists others too.
    pub fn upstream_index(&self) -> Option<Document> {
        let index = self.first().index.as_ref()?;
        let is_shared = self
            .platforms
            .iter()
            .all(|image| image.index.as_ref() == Some(index));
        (is_shared && self.manifests().all(|it| it.made.is_none()))
            .then(|| Document::upstream(index))
    }

    /// The one manifest, or an index of just the bundle's platforms.
    pub fn top(&self) -> Document {
        if let [image] = self.platforms.as_slice() {
            return Document::manifest(image);
        }
        let links = self.platforms.iter().map(|image| Link {
            platform: Some(image.platform.into()),
            ..Document::manifest(image).descriptor.into()
        });
        Document::made(oci::INDEX, oci::index_of(&Vec::from_iter(links)))
    }
}
