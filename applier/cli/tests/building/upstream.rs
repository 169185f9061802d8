//! Made-up releases and images, under upstream's paths.

use std::io::Write;

use kbundle_bundles::{Digest, oci};
use serde_json::{Value, json};

use crate::server::Server;

pub const BOTH: [&str; 2] = ["amd64", "arm64"];

#[derive(Debug, Clone, Copy)]
pub enum Flavour {
    /// An OCI index with an attestation, and gzip layers.
    Oci,
    DockerList,
    /// No index, and no media type in the manifest.
    ZstdAlone,
    PlainAlone,
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        archive.append_data(&mut header, path, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

pub fn script(text: &str) -> Vec<u8> {
    format!("#!/bin/sh\n# {text}\n").into_bytes()
}

pub fn noise(seed: &str, length: usize) -> Vec<u8> {
    (0..)
        .flat_map(|count| *Digest::of(format!("{seed}{count}")).as_bytes())
        .take(length)
        .collect()
}

pub fn layer(content: &str, arch: &str) -> Vec<u8> {
    tar(&[("file", format!("{content} for {arch}").as_bytes())])
}

impl Server {
    pub fn release(&self, path: &str, content: Vec<u8>) {
        let line = format!(
            "{}  {}\n",
            Digest::of(&content).hex(),
            path.rsplit('/').next().unwrap()
        );
        self.put(&format!("{path}.sha256"), line.clone());
        self.put(&format!("{path}.sha256sum"), line);
        self.put(path, content);
    }

    /// Becomes the newest patch of its minor release.
    pub fn kubernetes(&self, version: &str) {
        self.kubernetes_with(version, "etcd:3.6.5-0");
        // The default for 1.36.
        self.image("etcd:3.6.11-0", "later etcd", &BOTH, Flavour::Oci);
    }

    pub fn kubernetes_with(&self, version: &str, etcd: &str) {
        let own = ["apiserver", "controller-manager", "scheduler", "proxy"]
            .map(|it| format!("kube-{it}:v{version}"));
        let others = ["coredns/coredns:v1.12.1", "pause:3.10.1", etcd].map(String::from);
        let mut listing = String::new();
        for image in own.iter().chain(&others) {
            self.image(image, image, &BOTH, Flavour::Oci);
            listing += &format!("echo registry.k8s.io/{image}\n");
        }
        for arch in BOTH {
            for program in ["kubeadm", "kubelet", "kubectl"] {
                let path = format!("/k8s/release/v{version}/bin/linux/{arch}/{program}");
                self.release(
                    &path,
                    script(&format!("{program} {version} {arch}\n{listing}")),
                );
            }
        }
        let (minor, _) = version.rsplit_once('.').unwrap();
        self.put(
            &format!("/k8s/release/stable-{minor}.txt"),
            format!("v{version}"),
        );
    }

    pub fn containerd(&self, version: &str) {
        for arch in BOTH {
            let paths = [
                "bin/containerd",
                "bin/containerd-shim-runc-v2",
                "bin/containerd-stress",
                "bin/ctr",
            ];
            let scripts = paths.map(|path| script(&format!("{path} {version} {arch}")));
            let files = Vec::from_iter(paths.into_iter().zip(scripts.iter().map(Vec::as_slice)));
            let release = format!("/github/containerd/containerd/releases/download/v{version}");
            self.release(
                &format!("{release}/containerd-static-{version}-linux-{arch}.tar.gz"),
                gzip(&tar(&files)),
            );
        }
    }

    /// The default versions of runc, the CNI plugins and crictl.
    pub fn tools(&self, kubernetes_minor: &str) {
        let release = |project: &str, version: &str| {
            format!("/github/{project}/releases/download/v{version}")
        };
        let mut sums = "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n".to_owned();
        let runc = release("opencontainers/runc", "1.4.3");
        for arch in BOTH {
            let program = |name: &str| script(&format!("{name} {arch}"));
            sums += &format!("{}  runc.{arch}\n", Digest::of(program("runc")).hex());
            self.put(&format!("{runc}/runc.{arch}"), program("runc"));
            let plugins = tar(&[
                ("./LICENSE", b"text"),
                ("./bridge", &program("bridge")),
                ("./loopback", &program("loopback")),
            ]);
            let directory = release("containernetworking/plugins", "1.9.1");
            self.release(
                &format!("{directory}/cni-plugins-linux-{arch}-v1.9.1.tgz"),
                gzip(&plugins),
            );
            let version = format!("{kubernetes_minor}.0");
            let directory = release("kubernetes-sigs/cri-tools", &version);
            self.release(
                &format!("{directory}/crictl-v{version}-linux-{arch}.tar.gz"),
                gzip(&tar(&[("crictl", &program("crictl"))])),
            );
        }
        self.put(&format!("{runc}/runc.sha256sum"), sums);
    }

    /// Publishes `path:tag` with a base layer and one of its own, and returns the tag's digest.
    pub fn image(&self, name: &str, content: &str, arches: &[&str], flavour: Flavour) -> Digest {
        self.image_of(name, arches, flavour, |arch| {
            let compress = |plain: Vec<u8>| match flavour {
                Flavour::Oci | Flavour::DockerList => (Digest::of(&plain), gzip(&plain)),
                Flavour::ZstdAlone => {
                    (Digest::of(&plain), zstd::encode_all(&plain[..], 1).unwrap())
                }
                Flavour::PlainAlone => (Digest::of(&plain), plain),
            };
            vec![
                compress(layer("base", arch)),
                compress(layer(content, arch)),
            ]
        })
    }

    /// `layers` gives each layer's diff ID and its bytes as served.
    pub fn image_of(
        &self,
        name: &str,
        arches: &[&str],
        flavour: Flavour,
        layers: impl Fn(&str) -> Vec<(Digest, Vec<u8>)>,
    ) -> Digest {
        let (path, tag) = name.split_once(':').unwrap();
        let put = |kind: &str, media_type: &str, bytes: Vec<u8>| {
            let link = json!({ "mediaType": media_type, "digest": Digest::of(&bytes), "size": bytes.len() });
            self.put(&format!("/v2/{path}/{kind}/{}", Digest::of(&bytes)), bytes);
            link
        };
        let (index_type, manifest_type, layer_type) = match flavour {
            Flavour::Oci => (
                oci::INDEX,
                oci::MANIFEST,
                "application/vnd.oci.image.layer.v1.tar+gzip",
            ),
            Flavour::DockerList => (
                oci::DOCKER_INDEX,
                oci::DOCKER_MANIFEST,
                "application/vnd.docker.image.rootfs.diff.tar.gzip",
            ),
            Flavour::ZstdAlone => (
                "",
                oci::MANIFEST,
                "application/vnd.oci.image.layer.v1.tar+zstd",
            ),
            Flavour::PlainAlone => ("", oci::MANIFEST, oci::PLAIN_LAYER),
        };
        let attestation = json!({
            "mediaType": oci::MANIFEST, "digest": Digest::of("absent"), "size": 6,
            "platform": { "os": "unknown", "architecture": "unknown" },
        });
        let (mut links, mut top) = (vec![attestation], Value::Null);
        for arch in arches {
            let (diff_ids, served): (Vec<_>, Vec<_>) = layers(arch).into_iter().unzip();
            let config = json!({ "os": "linux", "architecture": arch, "rootfs": { "type": "layers", "diff_ids": diff_ids } });
            top = json!({
                "schemaVersion": 2,
                "config": put("blobs", oci::CONFIG, config.to_string().into()),
                "layers": Vec::from_iter(served.into_iter().map(|layer| put("blobs", layer_type, layer))),
            });
            if !index_type.is_empty() {
                top["mediaType"] = manifest_type.into();
            }
            let mut link = put("manifests", manifest_type, top.to_string().into());
            link["platform"] = json!({ "os": "linux", "architecture": arch });
            links.push(link);
        }
        if !index_type.is_empty() {
            top = json!({ "schemaVersion": 2, "mediaType": index_type, "manifests": links });
            put("manifests", index_type, top.to_string().into());
        }
        self.put(&format!("/v2/{path}/manifests/{tag}"), top.to_string());
        Digest::of(top.to_string())
    }
}
