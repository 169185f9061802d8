//! Pinning images.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use kbundle_addons::is_bare;
use kbundle_bundles::{Addon, Audience, Descriptor, Image, Layer, Platform, Purpose, oci};
use kbundle_manifests::manifest::{ImageName, ImageRequest, Location, etcd, expand};

use super::{Rebuilt, Resolver, addons};
use crate::{
    builder::concurrently,
    fetch::image_source::ImageSource,
    image_names::{name_of, selects},
};

/// What kubeadm asks for, by the last part of the repository.
const KUBEADM_IMAGES: [(&str, Purpose); 7] = [
    ("coredns", Purpose::Coredns),
    ("etcd", Purpose::Etcd),
    ("kube-apiserver", Purpose::KubeApiserver),
    ("kube-controller-manager", Purpose::KubeControllerManager),
    ("kube-proxy", Purpose::KubeProxy),
    ("kube-scheduler", Purpose::KubeScheduler),
    ("pause", Purpose::Pause),
];

struct Wanted {
    request: ImageRequest,
    purpose: Purpose,
}

impl Resolver<'_> {
    pub(super) fn images(&self, kubeadm_images: &[String], addons: &[Addon]) -> Result<Vec<Image>> {
        let mut old = BTreeMap::<_, Vec<_>>::new();
        for image in self.old.into_iter().flat_map(|old| &old.images) {
            old.entry(name_of(image).identity())
                .or_default()
                .push(image);
        }
        let (mut entries, mut unpinned) = (Vec::new(), Vec::new());
        let mut all = self.wanted_images(kubeadm_images)?;
        self.add_addon_images(addons, &mut all)?;
        for wanted in all {
            let candidates = old
                .get(&wanted.request.name.identity())
                .into_iter()
                .flatten();
            let pins: Vec<_> = candidates
                .copied()
                .filter(|pin| self.holds(pin, &wanted))
                .collect();
            for platform in &self.manifest.platforms {
                if !pins.iter().any(|pin| pin.platform == *platform) {
                    unpinned.push(format!("{} ({platform})", wanted.request.name));
                }
            }
            entries.push((wanted, pins));
        }
        self.may_pin(unpinned)?;
        let images = concurrently(&entries, |(wanted, pins)| {
            (self.for_each_platform(wanted, pins)).with_context(|| wanted.request.name.to_string())
        })?;
        let mut images = images.concat();
        images.sort_by_cached_key(|image| (image.name(), image.platform));
        Ok(images)
    }

    fn wanted_images(&self, kubeadm_images: &[String]) -> Result<Vec<Wanted>> {
        let mut wanted = Vec::new();
        for text in kubeadm_images {
            wanted.push(self.kubeadm_image(text)?);
        }
        for (name, purpose) in KUBEADM_IMAGES {
            let count = wanted.iter().filter(|it| it.purpose == purpose).count();
            ensure!(
                count == 1,
                "kubeadm lists {count} images for {name}, where a cluster needs one"
            );
        }
        let lvscare = self.manifest.lvscare.clone();
        wanted.extend(lvscare.map(|request| Wanted {
            request,
            purpose: Purpose::Lvscare,
        }));

        // Listing one of the above gives it a source, a digest or more hosts.
        let built_in = wanted.len();
        for request in self.manifest.images.iter().cloned() {
            match wanted[..built_in]
                .iter_mut()
                .find(|it| it.request.name.collides_with(&request.name))
            {
                Some(Wanted {
                    request: needed, ..
                }) => {
                    *needed = ImageRequest {
                        only: needed.only.union(&request.only),
                        ..request
                    };
                }
                None => wanted.push(Wanted {
                    request,
                    purpose: Purpose::Listed,
                }),
            }
        }
        Ok(wanted)
    }

    /// An image that the manifest lists as well keeps the source and the hosts that it is listed with.
    fn add_addon_images(&self, addons: &[Addon], wanted: &mut Vec<Wanted>) -> Result<()> {
        for (addon, request) in addons.iter().zip(&self.manifest.addons) {
            // kbundle vouches for what a ready add-on starts by itself.
            let started = addon
                .mentions
                .iter()
                .filter(|it| request.ready.is_some() && !is_bare(&it.image));
            for found in addon.images.iter().chain(started) {
                let mut name: ImageName = found.image.parse().map_err(anyhow::Error::msg)?;
                // A tag has one digest in a bundle, and a pod that names a digest asks for nothing else.
                if name.digest.is_some()
                    && wanted
                        .iter()
                        .any(|it| it.request.name.collides_with(&name) && it.request.name != name)
                {
                    name.tag = None;
                }
                match wanted
                    .iter_mut()
                    .find(|it| it.request.name.collides_with(&name))
                {
                    Some(Wanted {
                        purpose: Purpose::Listed,
                        ..
                    }) => {}
                    Some(Wanted { request: other, .. }) => {
                        other.only = other.only.union(&request.only)
                    }
                    None => wanted.push(Wanted {
                        request: ImageRequest {
                            name,
                            from: None,
                            only: request.only.clone(),
                            original_layers: self.manifest.original_layers,
                        },
                        purpose: Purpose::Addon,
                    }),
                }
            }
        }
        let bundled: Vec<_> = wanted
            .iter()
            .map(|it| it.request.name.to_string())
            .collect();
        addons::check_mentions(addons, &bundled)
    }

    fn kubeadm_image(&self, text: &str) -> Result<Wanted> {
        let mut name: ImageName = text
            .parse()
            .map_err(|error| anyhow!("kubeadm lists {text:?}: {error}"))?;
        let known = KUBEADM_IMAGES
            .iter()
            .find(|(last, _)| name.repository.rsplit('/').next() == Some(last));
        let purpose = known.map_or(Purpose::Listed, |(_, purpose)| *purpose);
        if purpose == Purpose::Etcd {
            name.tag = self.etcd_tag(&name);
        }
        let only = match purpose {
            Purpose::KubeApiserver
            | Purpose::KubeControllerManager
            | Purpose::KubeScheduler
            | Purpose::Etcd => Audience::control_planes(),
            _ => Audience::default(),
        };
        let original_layers = self.manifest.original_layers;
        Ok(Wanted {
            request: ImageRequest {
                name,
                from: None,
                only,
                original_layers,
            },
            purpose,
        })
    }

    /// The manifest's tag for etcd, or else kubeadm's, raised so that the next minor's defaults are a safe step.
    /// Within a minor, an existing pin of kubeadm's tag is kept.
    fn etcd_tag(&self, kubeadms: &ImageName) -> Option<String> {
        let old = self
            .old
            .filter(|old| old.kubernetes.minor == self.manifest.kubernetes.minor());
        let mut pins = old.into_iter().flat_map(|old| &old.images);
        let stays = pins.any(|pin| {
            pin.purpose == Purpose::Etcd
                && pin.tag == kubeadms.tag
                && !self.moves(|name| selects(name, kubeadms) || name == "kubernetes")
        });
        let raised = kubeadms
            .tag
            .as_deref()
            .filter(|_| !stays)
            .and_then(|tag| etcd::raised(self.manifest.kubernetes.minor(), tag));
        self.manifest
            .etcd
            .clone()
            .or(raised)
            .or(kubeadms.tag.clone())
    }

    /// Whether an existing pin of the same name answers the request, and is to stay.
    fn holds(&self, pin: &Image, Wanted { request, purpose }: &Wanted) -> bool {
        let pinned = name_of(pin);
        let is_kubeadms = purpose.is_kubeadms();
        request
            .name
            .digest
            .is_none_or(|digest| digest == pin.top().digest)
            && pin.from == from_for(request, pin.platform)
            && !self.moves(|name| selects(name, &pinned) || is_kubeadms && name == "kubernetes")
    }

    fn for_each_platform(
        &self,
        Wanted { request, purpose }: &Wanted,
        pins: &[&Image],
    ) -> Result<Vec<Image>> {
        let mut images: Vec<Image> = Vec::new();
        for &platform in &self.manifest.platforms {
            let image = match pins.iter().find(|pin| pin.platform == platform) {
                Some(&pin) => self.check_local_image(request, pin).map(|()| pin.clone())?,
                None => {
                    // A further platform comes from the same index, wherever the tag points now.
                    let sibling = pins.first().copied().or(images.first());
                    let name = sibling.filter(|_| request.from.is_none()).map(name_of);
                    self.pin_image(request, name.unwrap_or(request.name.clone()), platform)?
                }
            };
            let (only, original_layers) = (request.only.clone(), request.original_layers);
            images.push(Image {
                purpose: *purpose,
                only,
                original_layers,
                ..image
            });
        }
        Ok(images)
    }

    /// The store would hide that a local image has been rebuilt.
    fn check_local_image(&self, request: &ImageRequest, pin: &Image) -> Result<()> {
        if let Some(from) = &pin.from
            && let Ok(Location::Images(path)) = Location::parse(from)
            && self.manifest.source.resolve(path).exists()
        {
            let name = request.name.clone();
            let source = ImageSource::open(
                self.builder,
                &self.manifest.source,
                &self.layouts,
                name,
                Some(from),
                pin.platform,
            )?;
            let (expected, found) = (pin.top().digest, source.top()?.blob().digest);
            ensure!(
                found == expected,
                Rebuilt {
                    path: path.to_owned(),
                    image: request.name.to_string(),
                    expected,
                    found
                }
            );
        }
        Ok(())
    }

    fn pin_image(
        &self,
        request: &ImageRequest,
        name: ImageName,
        platform: Platform,
    ) -> Result<Image> {
        let from = from_for(request, platform);
        let by_tag = name.digest.is_none();
        let source = ImageSource::open(
            self.builder,
            &self.manifest.source,
            &self.layouts,
            name,
            from.as_deref(),
            platform,
        )?;
        if by_tag && source.is_mirror() {
            self.note_mirror_only_pin(request.name.to_string());
        }
        Ok(Image {
            from,
            ..describe(&source, &request.name, platform)?
        })
    }
}

/// Reads the image into the store.
pub fn describe(source: &ImageSource, name: &ImageName, platform: Platform) -> Result<Image> {
    let top = source.top()?;
    let (index, manifest) = match top.media_type.as_str() {
        oci::INDEX | oci::DOCKER_INDEX => {
            let manifest = choose(&parse(&source.manifest(&top)?, "index")?, platform)?;
            (Some(top), manifest)
        }
        _ => (None, top),
    };
    let links: oci::Manifest = parse(&source.manifest(&manifest)?, "manifest")?;
    let config = links.config.descriptor();
    let oci::Config { system, rootfs } = parse(&source.config(&config)?, "config")?;
    // An index's word counts for more: cross-built images often carry the builder's config.
    ensure!(
        index.is_some() || system.suits(platform),
        lacks(platform, [system.to_string()])
    );
    ensure!(
        rootfs.diff_ids.len() == links.layers.len(),
        "its manifest and config differ in their number of layers"
    );

    let mut layers = Vec::new();
    for (link, diff_id) in links.layers.iter().zip(rootfs.diff_ids) {
        let upstream = link.descriptor();
        let plain = source.plain_layer(&upstream, diff_id)?;
        layers.push(Layer { upstream, plain });
    }
    Ok(Image {
        repository: name.repository.clone(),
        tag: name.tag.clone(),
        purpose: Purpose::Listed,
        platform,
        only: Audience::default(),
        from: None,
        original_layers: false,
        index,
        manifest,
        config,
        layers,
    })
}

fn from_for(request: &ImageRequest, platform: Platform) -> Option<String> {
    request
        .from
        .as_ref()
        .map(|from| expand(from, platform, None))
}

fn parse<T: serde::de::DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .with_context(|| format!("its {what} is not that of a container image"))
}

fn choose(index: &oci::Index, platform: Platform) -> Result<Descriptor> {
    let images = index.manifests.iter().filter_map(|link| {
        let is_manifest = matches!(
            link.media_type.as_str(),
            oci::MANIFEST | oci::DOCKER_MANIFEST
        );
        // Attestations are listed as manifests for the platform unknown/unknown.
        Some((
            link,
            link.platform
                .as_ref()
                .filter(|it| is_manifest && it.os != "unknown")?,
        ))
    });
    match images.clone().find(|(_, system)| system.suits(platform)) {
        Some((link, _)) => Ok(link.descriptor()),
        None => Err(lacks(
            platform,
            images.map(|(_, system)| system.to_string()),
        )),
    }
}

fn lacks(platform: Platform, present: impl IntoIterator<Item = String>) -> anyhow::Error {
    let present = Vec::from_iter(present).join(", ");
    anyhow!("it has no {platform}, only [{present}]; choose another image, or drop the platform")
}
