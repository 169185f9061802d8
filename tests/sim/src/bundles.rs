//! Real bundle files, whose programs and images are a few bytes each.

use std::{collections::HashMap, io::Write, sync::LazyLock};

use kbundle_bundles::{
    Blob, Bundle, Descriptor, Digest, Level, Lock, Pack, Recipe, oci, write_bundle,
};
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    First,
    Patch,
    Minor,
}

static BUNDLES: LazyLock<[[(Bundle, Blobs); 2]; 3]> = LazyLock::new(|| {
    Release::ALL.map(|release| [false, true].map(|addon| build(release, addon, 0)))
});

pub(crate) fn blob(digest: Digest) -> &'static [u8] {
    BUNDLES
        .iter()
        .flatten()
        .find_map(|(_, blobs)| blobs.0.get(&digest))
        .unwrap()
}

impl Release {
    pub const ALL: [Self; 3] = [Self::First, Self::Patch, Self::Minor];

    pub fn kubernetes(self) -> &'static str {
        ["1.33.1", "1.33.4", "1.34.3"][self as usize]
    }

    pub fn bundle(self) -> &'static Bundle {
        &BUNDLES[self as usize][0].0
    }

    /// The same with lvscare and an add-on: a Deployment, and a ConfigMap that has another name in each release.
    pub fn with_addon(self) -> &'static Bundle {
        &BUNDLES[self as usize][1].0
    }

    /// The same with so many further images, made anew each time. Hosts cannot copy its files from each other.
    pub(crate) fn with_images(self, count: usize) -> &'static Bundle {
        Box::leak(Box::new(build(self, false, count).0))
    }

    /// The one whose kubelet has this digest.
    pub(crate) fn of_kubelet(digest: Digest) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|it| Digest::of(content("bin/kubelet", it.kubernetes())) == digest)
    }
}

fn content(name: &str, version: &str) -> String {
    format!("{name} {version}")
}

#[derive(Default)]
struct Blobs(HashMap<Digest, Vec<u8>>);

impl Blobs {
    fn add(&mut self, media_type: &str, bytes: impl Into<Vec<u8>>) -> Descriptor {
        let bytes = bytes.into();
        let Blob { digest, size } = Blob::of(&bytes);
        self.0.insert(digest, bytes);
        Descriptor {
            media_type: media_type.to_owned(),
            size,
            digest,
        }
    }

    fn binary(&mut self, (name, version, paths): (&str, &str, &[&str])) -> Value {
        let file = |path: &&str| {
            let Descriptor { size, digest, .. } = self.add("a/b", content(path, version));
            json!({"path": path, "size": size, "digest": digest})
        };
        let files = Vec::from_iter(paths.iter().map(file));
        json!({
            "name": name, "version": version, "platform": "linux/amd64", "source": format!("https://example.com/{name}"),
            "size": files[0]["size"], "digest": files[0]["digest"], "files": files,
        })
    }

    fn addon(&mut self, version: &str) -> Value {
        let pod = json!({"metadata": {"labels": {"release": version}}, "spec": {"containers": [{"name": "web", "image": "registry.k8s.io/pause:3.10"}]}});
        let objects = [
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("web-{version}")}}),
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"replicas": 1, "template": pod}}),
        ];
        let Descriptor { size, digest, .. } =
            self.add("a/b", objects.map(|it| format!("---\n{it}\n")).concat());
        json!({"name": "web", "manifests": [{"source": "file:web.yaml", "size": size, "digest": digest}]})
    }

    fn image(&mut self, (name, tag, only): (&str, &str, &[&str])) -> Value {
        let layer = self.add(oci::PLAIN_LAYER, content(name, tag));
        let config = self.add(
            oci::CONFIG,
            json!({"rootfs": {"diff_ids": [layer.digest]}}).to_string(),
        );
        let manifest = self.add(
            oci::MANIFEST,
            oci::manifest_of(&config, [layer.clone()].into_iter()),
        );
        json!(kbundle_bundles::Image {
            repository: format!("registry.k8s.io/{name}"),
            tag: Some(tag.to_owned()),
            purpose: serde_json::from_value(name.rsplit('/').next().into()).unwrap(),
            platform: kbundle_bundles::Platform::Amd64,
            only: serde_json::from_value(only.into()).unwrap(),
            from: None,
            original_layers: false,
            index: None,
            manifest,
            config,
            layers: vec![kbundle_bundles::Layer {
                plain: layer.blob(),
                upstream: layer
            }],
        })
    }
}

fn build(release: Release, has_addon: bool, more_images: usize) -> (Bundle, Blobs) {
    let (version, mut blobs) = (release.kubernetes(), Blobs::default());
    let binaries: [(_, _, &[_]); 6] = [
        ("cni-plugins", "1.8.0", &["cni/bridge"]),
        ("containerd", "2.1.4", &["bin/containerd", "bin/ctr"]),
        ("kubeadm", version, &["bin/kubeadm"]),
        ("kubectl", version, &["bin/kubectl"]),
        ("kubelet", version, &["bin/kubelet"]),
        ("runc", "1.3.3", &["bin/runc"]),
    ];
    let (tag, control_planes) = (&*format!("v{version}"), &["control-plane"][..]);
    let mut images = vec![
        ("coredns/coredns", "v1.12.0", &[][..]),
        ("etcd", "3.5.21-0", control_planes),
        ("kube-apiserver", tag, control_planes),
        ("kube-controller-manager", tag, control_planes),
        ("kube-proxy", tag, &[]),
        ("kube-scheduler", tag, control_planes),
        ("pause", "3.10", &[]),
    ];
    if has_addon {
        images.insert(6, ("lvscare", tag, &["worker"]));
    }
    let names = Vec::from_iter((0..more_images).map(|it| format!("z{it:05}/listed")));
    images.extend(names.iter().map(|name| (&**name, tag, &[][..])));
    let lock: Lock = serde_json::from_value(json!({
        "format": 1, "name": "sim", "version": format!("{}.0.0", release as usize + 1), "kubernetes": version,
        "platforms": ["linux/amd64"], "recipe": "v1-zstd-1.6.0", "kubeadm-images": [],
        "binary": binaries.map(|it| blobs.binary(it)), "image": Vec::from_iter(images.into_iter().map(|it| blobs.image(it))),
        "addon": Vec::from_iter(has_addon.then(|| blobs.addon(version))),
    }))
    .unwrap();

    let level = Level::default();
    let compress = |plan: kbundle_bundles::PackPlan| {
        let mut bytes = Vec::new();
        let open = |blob: Blob| Ok(std::io::Cursor::new(&blobs.0[&blob.digest]));
        (plan.compress(open, &mut bytes, |_| {}).unwrap(), bytes)
    };
    let packs = Vec::from_iter(
        Recipe::of(&lock, level)
            .unwrap()
            .plan(&lock, &[].into())
            .into_iter()
            .map(compress),
    );
    let open = |pack: &Pack| Ok(&packs.iter().find(|(it, _)| it == pack).unwrap().1[..]);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let listed = packs.iter().map(|(pack, _)| pack.clone()).collect();
    write_bundle(&lock, level, None, listed, open, &mut file).unwrap();
    file.flush().unwrap();
    (Bundle::open(file.path()).unwrap(), blobs)
}
