//! Where artifacts come from: the lab's mirror on loopback or, with `--upstream` or without micromamba, upstream itself.

use std::{env, fs, path::Path, process::Command, thread};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Run, cache, file_server::FileServer, registry::Registry};

/// The Kubernetes version of the standard bundle.
pub const KUBERNETES: &str = "1.34.3";
/// The image that every lab bundle carries beyond kubeadm's.
pub const BUSYBOX: &str = "docker.io/library/busybox:1.37";

pub(crate) const ETCD: &str = "3.5.16-0";
pub const RUNC: &str = "1.1.5";
pub(crate) const CNI_PLUGINS: &str = "1.1.1";
pub(crate) const ARCH: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};

/// Each URL prefix, and the directory of the file server that stands for it.
const SITES: [(&str, &str); 2] = [
    ("https://dl.k8s.io", "k8s"),
    ("https://github.com", "github"),
];
const REGISTRIES: [&str; 2] = ["registry.k8s.io", "docker.io"];

/// The artifacts of one Kubernetes and one containerd version. Dropping it stops its servers.
pub struct Upstream {
    pub kubernetes: String,
    pub containerd: String,
    cni_plugins: String,
    mirror: Option<Mirror>,
}

struct Mirror {
    files: FileServer,
    registry: Registry,
}

/// The two digests, each `sha256:…`, by which a pod may name an image.
pub struct Digests {
    pub index: String,
    pub manifest: String,
}

impl Upstream {
    pub fn start() -> Self {
        Self::start_with(KUBERNETES, 1)
    }

    pub fn is_real() -> bool {
        env::var_os("KBUNDLE_UPSTREAM").is_some() || !is_on_path("micromamba")
    }

    /// Prepares these versions first, if the cache lacks them.
    pub fn start_with(kubernetes: &str, containerd_major: u32) -> Self {
        cache::install_packages();
        if Self::is_real() {
            let containerd = if containerd_major == 1 {
                "1.7.24"
            } else {
                "2.1.4"
            };
            return Self {
                kubernetes: kubernetes.into(),
                containerd: containerd.into(),
                cni_plugins: CNI_PLUGINS.into(),
                mirror: None,
            };
        }

        let major = containerd_major.to_string();
        let recipes: [&[&str]; 4] = [
            &["kubernetes", kubernetes, ETCD],
            &["common"],
            &["base-layer"],
            &["containerd", &major],
        ];
        let [release, common, base, containerd] = thread::scope(|scope| {
            let makers = recipes.map(|recipe| scope.spawn(|| cache::piece(recipe)));
            makers.map(|maker| maker.join().unwrap())
        });
        let files = [&release, &common, &containerd].map(|piece| piece.join("files"));
        let images = [&release, &common, &base].map(|piece| piece.join("registry"));
        Self {
            kubernetes: kubernetes.into(),
            containerd: fs::read_to_string(containerd.join("version"))
                .unwrap()
                .trim()
                .into(),
            cni_plugins: match containerd_major {
                1 => CNI_PLUGINS.into(),
                _ => fs::read_to_string(containerd.join("cni-version"))
                    .unwrap()
                    .trim()
                    .into(),
            },
            mirror: Some(Mirror {
                files: FileServer::start(files.into()),
                registry: Registry::start(&common.join("bin/docker-registry"), &images),
            }),
        }
    }

    /// Debian's docker-registry, for tests that run one of their own.
    pub fn registry_program() -> std::path::PathBuf {
        cache::piece(&["common"]).join("bin/docker-registry")
    }

    /// The arguments `--mirror FROM=TO …` for `kbundle lock` and `kbundle build`.
    pub fn mirror_flags(&self) -> Vec<String> {
        let Some(mirror) = &self.mirror else {
            return Vec::new();
        };
        let sites = SITES.map(|(site, _)| format!("{site}={}", self.url(site)));
        let registries =
            REGISTRIES.map(|name| format!("{name}=http://{}", mirror.registry.address));
        sites
            .into_iter()
            .chain(registries)
            .flat_map(|rule| ["--mirror".into(), rule])
            .collect()
    }

    /// The text of a `kbundle.toml` for these versions.
    pub fn manifest(&self) -> String {
        let Self {
            kubernetes,
            containerd,
            cni_plugins,
            ..
        } = self;
        format!(
            r#"schema = 1
name = "lab"
version = "1.0.0"
platforms = ["linux/{ARCH}"]
images = ["busybox:1.37"]

[kubernetes]
version = "{kubernetes}"
etcd = "{ETCD}"

[runtime]
containerd = "{containerd}"
runc = "{RUNC}"
cni-plugins = "{cni_plugins}"
crictl = false
"#
        )
    }

    /// Asks the registry, through skopeo. `image` is a full name, such as [`BUSYBOX`].
    pub fn digests(&self, image: &str) -> Digests {
        let mut inspect = Command::new("skopeo");
        inspect.args([
            "inspect",
            "--raw",
            &format!("--tls-verify={}", self.mirror.is_none()),
        ]);
        let output = inspect.arg(self.image_source(image)).run();
        let raw = &output.success().stdout;
        let index: Value = serde_json::from_str(raw).unwrap();
        let entries = index["manifests"].as_array().expect("not an index");
        let native = entries
            .iter()
            .find(|entry| entry["platform"]["architecture"] == ARCH);
        Digests {
            index: format!("sha256:{}", hex::encode(Sha256::digest(raw))),
            manifest: native.expect("no entry for this platform")["digest"]
                .as_str()
                .unwrap()
                .into(),
        }
    }

    /// Saves the file that upstream has at `url`.
    pub fn download(&self, url: &str, to: &Path) {
        let mut curl = Command::new("curl");
        curl.args(["-fsSL", "--noproxy", "127.0.0.1", "--create-dirs", "-o"])
            .arg(to);
        curl.arg(self.url(url)).run().success();
    }

    /// Adds `image`, under its full name, to the OCI layout at `layout`.
    pub fn pull(&self, image: &str, layout: &Path) {
        let mut copy = Command::new("skopeo");
        copy.args([
            "copy",
            &format!("--src-tls-verify={}", self.mirror.is_none()),
        ]);
        copy.arg(self.image_source(image))
            .arg(format!("oci:{}:{image}", layout.display()));
        copy.run().success();
    }

    fn url(&self, upstream: &str) -> String {
        let Some(mirror) = &self.mirror else {
            return upstream.into();
        };
        let rewrite = |(site, directory): &(&str, &str)| {
            Some(format!(
                "{}/{directory}{}",
                mirror.files.url(),
                upstream.strip_prefix(site)?
            ))
        };
        SITES
            .iter()
            .find_map(rewrite)
            .unwrap_or_else(|| panic!("the lab does not mirror {upstream}"))
    }

    pub(crate) fn image_source(&self, image: &str) -> String {
        let (_, path) = image
            .split_once('/')
            .expect("the image's name lacks a registry");
        match &self.mirror {
            Some(mirror) => format!("docker://{}/{path}", mirror.registry.address),
            None => format!("docker://{image}"),
        }
    }
}

fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join(program).is_file())
}
