//! Small made-up bundles.

use std::collections::HashMap;

use kbundle_bundles::{
    Audience, Binary, Blob, Bundle, Descriptor, Digest, Error, Image, InstalledFile, Layer, Level,
    Lock, Pack, PackPlan, Pinned, Platform, Purpose, Recipe, oci, write_bundle,
};
use serde_json::{from_value, json};
use tempfile::NamedTempFile;

#[derive(Debug, Clone)]
pub struct Sample {
    pub lock: Lock,
    blobs: HashMap<Digest, Vec<u8>>,
}

impl Sample {
    pub fn empty() -> Self {
        let lock = Lock {
            manifest: None,
            addons: Vec::new(),
            packages: Vec::new(),
            files: Vec::new(),
            hooks: Vec::new(),
            format: 1,
            name: "sample".to_owned(),
            version: "1.0".to_owned(),
            kubernetes: "1.34.3".parse().unwrap(),
            platforms: [Platform::Amd64].into(),
            recipe: "v1-zstd-1.6.0".to_owned(),
            kubeadm_images: Vec::new(),
            binaries: Vec::new(),
            images: Vec::new(),
        };
        Self {
            lock,
            blobs: HashMap::new(),
        }
    }

    pub fn small() -> Self {
        let mut sample = Self::empty();
        sample.binary("kubectl", b"#!kubectl").only = Audience::control_planes();
        sample.binary("kubelet", b"#!kubelet");
        sample.image(
            "registry.k8s.io/etcd",
            Purpose::Etcd,
            &["control-plane"],
            &[b"base", b"etcd"],
        );
        sample.image("registry.k8s.io/pause", Purpose::Pause, &[], &[b"base"]);
        sample.image("example.com/web", Purpose::Listed, &[], &[b"web", b""]);
        sample
    }

    /// With every kind of artifact.
    pub fn full() -> Self {
        let mut sample = Self::small();
        sample.binary("helm", b"#!helm").only = Audience::control_planes();
        sample.image("example.com/shop", Purpose::Addon, &[], &[b"shop"]);
        let mut pin = |name: &str| {
            let content = sample.add("a/b", name.as_bytes());
            Pinned::new(format!("file:{name}"), content.blob())
        };
        let chart = json!({
            "name": "web", "namespace": "shop", "pod-network": true,
            "chart": { "name": "web", "version": "1.2.0", "archive": pin("web.tgz") },
            "values": [pin("web.yaml")],
            "images": [{ "image": "example.com/shop:1", "place": "Deployment/web" }],
        });
        let manifests = json!({ "name": "job", "manifests": [pin("job.yaml")] });
        let packages = json!({
            "distribution": "debian:12", "platform": "linux/amd64", "format": "deb",
            "only": ["storage"], "names": ["socat"],
            "from": ["https://apt.example.com/debian bookworm main"],
            "package": [{ "name": "socat", "version": "1.7.4-2", "file": pin("socat.deb") }],
        });
        let file = json!({ "to": "/etc/site.conf", "mode": "0640", "content": pin("site.conf") });
        let hook = json!({ "name": "go.sh", "when": "after-join", "script": pin("go.sh") });
        sample.lock.addons = from_value(json!([chart, manifests])).unwrap();
        sample.lock.packages = vec![from_value(packages).unwrap()];
        sample.lock.files = vec![from_value(file).unwrap()];
        sample.lock.hooks = vec![from_value(hook).unwrap()];
        sample
    }

    pub fn moved_to(mut self, platform: Platform) -> Self {
        self.lock.platforms = [platform].into();
        for binary in &mut self.lock.binaries {
            binary.platform = platform;
        }
        for image in &mut self.lock.images {
            image.platform = platform;
        }
        self
    }

    pub fn binary(&mut self, name: &str, content: &[u8]) -> &mut Binary {
        let Descriptor { size, digest, .. } = self.add("a/b", content);
        self.lock.binaries.push_mut(Binary {
            name: name.to_owned(),
            version: "1.34.3".parse().unwrap(),
            platform: Platform::Amd64,
            only: Audience::default(),
            source: format!("https://example.com/{name}"),
            size,
            digest,
            files: vec![InstalledFile {
                path: format!("bin/{name}"),
                size,
                digest,
            }],
        })
    }

    pub fn image(&mut self, repository: &str, purpose: Purpose, only: &[&str], layers: &[&[u8]]) {
        let layers: Vec<_> = layers
            .iter()
            .map(|layer| self.add(oci::PLAIN_LAYER, layer))
            .collect();
        let diff_ids = serde_json::to_string(&Vec::from_iter(layers.iter().map(|it| it.digest)));
        let config = format!(r#"{{"rootfs":{{"diff_ids":{}}}}}"#, diff_ids.unwrap());
        let config = self.add(oci::CONFIG, config.as_bytes());
        let manifest = self.add(
            oci::MANIFEST,
            &oci::manifest_of(&config, layers.iter().cloned()),
        );
        let index = self.add(oci::INDEX, &oci::index_of(&[manifest.clone().into()]));
        self.lock.images.push(Image {
            repository: repository.to_owned(),
            tag: Some("1".to_owned()),
            purpose,
            platform: Platform::Amd64,
            only: Audience(only.iter().map(|name| name.to_string()).collect()),
            from: None,
            original_layers: false,
            index: Some(index),
            manifest,
            config,
            layers: layers
                .into_iter()
                .map(|upstream| Layer {
                    plain: upstream.blob(),
                    upstream,
                })
                .collect(),
        });
    }

    pub fn add(&mut self, media_type: &str, content: &[u8]) -> Descriptor {
        let Blob { digest, size } = Blob::of(content);
        self.blobs.insert(digest, content.to_vec());
        Descriptor {
            media_type: media_type.to_owned(),
            size,
            digest,
        }
    }

    pub fn content(&self, blob: &Blob) -> &[u8] {
        &self.blobs[&blob.digest]
    }

    pub fn packs(&self, level: Level) -> Vec<(Pack, Vec<u8>)> {
        let plans = Recipe::of(&self.lock, level)
            .unwrap()
            .plan(&self.lock, &[].into());
        self.compress(&plans)
    }

    fn open(&self, blob: Blob) -> std::io::Result<std::io::Cursor<&[u8]>> {
        Ok(std::io::Cursor::new(self.content(&blob)))
    }

    fn compress(&self, plans: &[PackPlan]) -> Vec<(Pack, Vec<u8>)> {
        let compressed = plans.iter().map(|plan| {
            let mut bytes = Vec::new();
            let pack = plan.compress(|blob| self.open(blob), &mut bytes, |_| {});
            (pack.unwrap(), bytes)
        });
        compressed.collect()
    }

    pub fn bytes(&self, level: Level) -> Vec<u8> {
        self.write(level, None, &self.packs(level))
    }

    /// With a patch for each blob that can have one. It must also hold the content of the base's blobs.
    pub fn delta_on(&self, base: &Bundle) -> Vec<u8> {
        let recipe = Recipe::of(&self.lock, Level::Default).unwrap();
        let omitted = base.lock().blobs();
        let candidates = recipe.candidates(&self.lock, base, &omitted);
        let patches = candidates.choose(|blob| self.open(blob)).unwrap();
        let [plans, _] = recipe.delta_plans(&self.lock, &omitted, &patches);
        self.write(Level::Default, Some(base.id()), &self.compress(&plans))
    }

    fn write(&self, level: Level, base: Option<Digest>, packs: &[(Pack, Vec<u8>)]) -> Vec<u8> {
        let open = |pack: &Pack| Ok(&packs.iter().find(|(it, _)| it == pack).unwrap().1[..]);
        let (listed, mut bytes) = (
            packs.iter().map(|(pack, _)| pack.clone()).collect(),
            Vec::new(),
        );
        write_bundle(&self.lock, level, base, listed, open, &mut bytes).unwrap();
        bytes
    }
}

pub fn noise(seed: u8, length: usize) -> Vec<u8> {
    let blocks = (0u32..).map(|count| Digest::of([&[seed][..], &count.to_le_bytes()].concat()));
    blocks
        .flat_map(|digest| *digest.as_bytes())
        .take(length)
        .collect()
}

pub fn save(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

pub fn verify(path: &std::path::Path) -> Result<(), Error> {
    Bundle::open(path)?.verify(|_| {})
}

/// Why these bytes are refused.
#[track_caller]
pub fn refusal(bytes: &[u8]) -> String {
    verify(save(bytes).path())
        .expect_err("it was accepted")
        .problem
        .to_string()
}
