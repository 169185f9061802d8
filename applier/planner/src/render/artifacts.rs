//! The share of the bundle that a node needs.

use std::collections::{BTreeMap, BTreeSet};

use kbundle_bundles::{Blob, Descriptor, Digest, Image, Lock, Pack, Platform, Purpose};
use kbundle_manifests::inventory::{Host, KubeProxy};
use kbundle_protocol::{Generation, HostImage, ImageSet, Share};

use super::{extras::Extras, registry};
use crate::model::{DesiredState, Node, Runtime, RuntimeKind};

#[derive(Debug, Clone)]
pub struct Artifacts {
    pub generation: Generation,
    /// `None` where kbundle cannot give the runtime images.
    pub images: Option<ImageSet>,
    pub extras: Extras,
}

impl Artifacts {
    pub fn of(desired: &DesiredState, node: &Node) -> Self {
        let runtime = &node.runtime;
        let images = (runtime.kind != RuntimeKind::Named).then(|| ImageSet {
            socket: runtime.socket.clone(),
            root: runtime.root.clone(),
            snapshotter: runtime.snapshotter.clone(),
            images: images(desired, node)
                .into_iter()
                .map(|image| host_image(desired, node, image))
                .collect(),
        });
        Self {
            generation: generation(desired.lock, node.config(), node.host.platform, runtime),
            images,
            extras: Extras::of(desired, node),
        }
    }

    /// All that the host should hold.
    pub fn blobs(&self) -> Vec<Blob> {
        let documents = self
            .images
            .iter()
            .flat_map(|set| &set.images)
            .flat_map(|it| &it.documents);
        let blobs =
            BTreeSet::from_iter(documents.map(Descriptor::blob).chain(self.required_blobs()));
        blobs.into_iter().collect()
    }

    /// Those without which it cannot run.
    pub fn required_blobs(&self) -> Vec<Blob> {
        let images = self
            .images
            .iter()
            .flat_map(|set| &set.images)
            .flat_map(HostImage::blobs);
        let blobs: BTreeSet<_> = self
            .generation
            .files
            .iter()
            .map(|file| file.blob())
            .chain(images)
            .chain(self.extras.blobs())
            .collect();
        blobs.into_iter().collect()
    }

    pub fn size(&self) -> u64 {
        self.blobs().iter().map(|blob| blob.size).sum()
    }

    pub fn share(&self) -> Share {
        let images = self.images.iter().flat_map(|set| &set.images);
        Share {
            generation: self.generation.id(),
            blobs: self.blobs().iter().map(|blob| blob.digest).collect(),
            images: images.map(|image| image.name().to_owned()).collect(),
            patch_bases: BTreeSet::new(),
        }
    }
}

/// The names that a member's containerd must give up: those of images that are no longer loaded, and, as it changes bundles,
/// those under which the site's registry now has another image.
pub fn stale_names(desired: &DesiredState, node: &Node, runs_bundle: bool) -> Vec<String> {
    let own = |image: &&Image| {
        image.platform == node.host.platform && node.runtime.kind != RuntimeKind::Named
    };
    let is_wanted = |name: &String| {
        desired
            .loaded
            .images
            .iter()
            .chain(&desired.lock.images)
            .any(|it| it.name() == *name)
    };
    let before = desired
        .cluster
        .into_iter()
        .filter(|it| it.loaded != desired.loaded)
        .flat_map(|it| &it.loaded.images);
    let forgotten = before
        .filter(own)
        .map(Image::name)
        .filter(|name| !is_wanted(name));
    let bundled = desired
        .lock
        .images
        .iter()
        .filter(own)
        .filter(|_| !runs_bundle);
    let rebuilt = bundled.filter(|it| {
        desired.superseded.contains_key(&it.name()) && registry::serves(desired, node, it)
    });
    forgotten.chain(rebuilt.map(Image::name)).collect()
}

/// The packs that hold bytes which a host lacks.
pub fn packs_for<'a>(packs: &'a [Pack], missing: &BTreeMap<Digest, u64>) -> Vec<&'a Pack> {
    let is_needed = |pack: &&Pack| {
        pack.segments.iter().any(|segment| {
            let arrived = missing.get(&segment.blob.digest);
            arrived.is_some_and(|&arrived| {
                arrived < segment.offset + segment.length || segment.blob.size == 0
            })
        })
    };
    packs.iter().filter(is_needed).collect()
}

pub fn generation(lock: &Lock, host: &Host, platform: Platform, runtime: &Runtime) -> Generation {
    let (mut files, mut commands) = (Vec::new(), Vec::new());
    let addressed = |binary: &&kbundle_bundles::Binary| {
        binary.platform == platform && binary.only.includes(host.role_and_groups())
    };
    for binary in lock.binaries.iter().filter(addressed) {
        let hosts_own = matches!(runtime.kind, RuntimeKind::Adopted | RuntimeKind::Named)
            && ["containerd", "runc"].contains(&&*binary.name);
        for file in &binary.files {
            if !hosts_own {
                commands.extend(file.path.strip_prefix("bin/").map(str::to_owned));
            }
            if !hosts_own || (file.path == "bin/ctr" && runtime.kind == RuntimeKind::Adopted) {
                files.push(file.clone());
            }
        }
    }
    Generation {
        files,
        commands,
        cni_directory: runtime.cni_plugins.clone(),
    }
}

fn images<'a>(desired: &'a DesiredState, node: &Node) -> Vec<&'a Image> {
    let is_used = |image: &Image| match image.purpose {
        Purpose::Lvscare => uses_lvscare(desired, node),
        Purpose::KubeProxy => desired.settings.record.kube_proxy != KubeProxy::None,
        _ => true,
    };
    let addressed = |image: &&Image| {
        image.platform == node.host.platform
            && (node.config().takes_all_images
                || image.only.includes(node.config().role_and_groups()))
    };
    desired
        .lock
        .images
        .iter()
        .filter(addressed)
        .filter(|image| is_used(image) && !registry::serves(desired, node, image))
        .chain(desired.loaded_images().filter(addressed))
        .collect()
}

pub fn image<'a>(desired: &DesiredState<'a>, node: &Node, purpose: Purpose) -> Option<&'a Image> {
    desired
        .lock
        .images
        .iter()
        .find(|image| image.platform == node.host.platform && image.purpose == purpose)
}

fn host_image(desired: &DesiredState, node: &Node, image: &Image) -> HostImage {
    let by_digest = image
        .index
        .iter()
        .chain([&image.manifest])
        .map(|it| format!("{}@{}", image.repository, it.digest));
    let sandbox = node
        .runtime
        .sandbox_alias
        .clone()
        .filter(|_| image.purpose == Purpose::Pause);
    let mut names = vec![image.name()];
    for name in by_digest
        .chain(sandbox)
        .chain(mirrored_name(desired, image))
    {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    HostImage {
        names,
        config: image.config.blob(),
        layers: image.carried_layers().collect(),
        documents: image
            .index
            .iter()
            .chain([&image.manifest])
            .cloned()
            .collect(),
    }
}

/// The name by which a cluster with another `imageRepository` asks for one of kubeadm's images.
fn mirrored_name(desired: &DesiredState, image: &Image) -> Option<String> {
    let config = &desired.kubeadm_config;
    let own = match image.purpose {
        other if !other.is_kubeadms() => return None,
        Purpose::Etcd => config["etcd"]["local"]["imageRepository"].as_str(),
        Purpose::Coredns => config["dns"]["imageRepository"].as_str(),
        _ => None,
    };
    let repository = own
        .or(config["imageRepository"].as_str())
        .filter(|repository| *repository != "registry.k8s.io")?;
    Some(format!(
        "{repository}/{}:{}",
        image.repository.rsplit('/').next()?,
        image.tag.as_ref()?
    ))
}

/// lvscare knows only IPVS and IPv4.
pub fn uses_lvscare(desired: &DesiredState, node: &Node) -> bool {
    !node.is_control_plane()
        && node.facts().kernel.ipvs
        && desired.settings.record.vip.is_some_and(|vip| vip.is_ipv4())
}
