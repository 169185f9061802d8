//! Where add-ons and OS packages come from: a chart repository, a registry and part of Debian's archive, on loopback.

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::{BUSYBOX, Output, Registry, Run, Upstream, cache, file_server::FileServer};

const HELM: &str = "4.2.0";

/// Serves `apps`, `charts`, `debian`, `debs` and `rpms` under `example.com`. Its directory starts as a copy of
/// `tests/fixtures/site`, and is where bundles are built.
pub struct Vendor {
    pub upstream: Upstream,
    pub registry: Registry,
    files: FileServer,
    piece: PathBuf,
    directory: TempDir,
}

impl Vendor {
    /// The archive has these packages, and all that they need.
    pub fn start(packages: &[&str]) -> Self {
        Self::with_helm(HELM, packages)
    }

    pub fn with_helm(helm: &str, packages: &[&str]) -> Self {
        let (piece, directory) = (
            cache::piece(&[&["site", helm], packages].concat()),
            cache::scratch(),
        );
        let vendor = Self {
            upstream: Upstream::start(),
            registry: Registry::empty(|_| {}),
            files: FileServer::start(vec![piece.join("files"), directory.path().join("served")]),
            piece,
            directory,
        };
        vendor.sh(&format!(
            "cp -r '{}'/fixtures/site/* .",
            env!("CARGO_MANIFEST_DIR")
        ));
        vendor
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// In its directory, with Helm on the path.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let script = format!("PATH={}/bin:$PATH\n{script}", self.piece.display());
        let mut shell = Command::new("bash");
        shell
            .args(["-ec", &script])
            .current_dir(&self.directory)
            .env("HOME", self.path("home"));
        shell
            .env("REGISTRY", self.registry.address.to_string())
            .run()
            .text()
    }

    /// Copies busybox to each of these names in its registry.
    pub fn publish_images(&self, names: &str) {
        let busybox = self.upstream.image_source(BUSYBOX);
        self.sh(&format!(
            "for name in {names}; do skopeo copy -q --src-tls-verify=false --dest-tls-verify=false {busybox} docker://$REGISTRY/$name; done"
        ));
    }

    /// Publishes busybox under this name, with `code` in its variable `CODE`. So each code makes another image.
    pub fn publish_build(&self, name: &str, code: &str) {
        self.publish_images(name);
        let crane = crate::outside_tools().join("usr/bin/crane");
        self.sh(&format!(
            "{} mutate --insecure --env CODE={code} $REGISTRY/{name}",
            crane.display()
        ));
    }

    /// Puts the directory `chart`, as this version, into the repository and the registry.
    pub fn publish_chart(&self, version: &str) {
        self.sh(&format!(
            "helm package chart --version {version} -d served/charts; helm repo index served/charts
             helm push --plain-http served/charts/app-{version}.tgz oci://$REGISTRY/charts"
        ));
    }

    /// Makes `site.toml` list the directory `chart` so many times, with the images that it needs published.
    pub(crate) fn list_charts(&self, count: usize) {
        self.publish_images("app:1 init:1 hook:1 migrate:1");
        let entry = |number| format!("[[addon]]\nname = 'app{number}'\nchart = 'chart'\n");
        fs::write(
            self.path("site.toml"),
            String::from_iter((0..count).map(entry)),
        )
        .unwrap();
    }

    /// Builds `output` from the lab's manifest with these images besides, and `site.toml` after it.
    pub fn build(&self, images: &str, output: &str) -> Output {
        self.build_command(images).args(["-o", output]).run()
    }

    pub fn build_command(&self, images: &str) -> Command {
        self.command("build", images)
    }

    pub(crate) fn command(&self, subcommand: &str, images: &str) -> Command {
        let manifest = self
            .upstream
            .manifest()
            .replace("images = [", &format!("images = [{images}"));
        let site = fs::read_to_string(self.path("site.toml")).unwrap();
        fs::write(self.path("kbundle.toml"), format!("{manifest}\n{site}")).unwrap();
        let (mut build, url) = (Command::new(crate::kbundle_bin()), self.files.url());
        build.arg(subcommand).args(self.upstream.mirror_flags());
        for (host, place) in [
            ("get.helm.sh", "helm"),
            ("charts.example.com", "charts"),
            ("debian.example.com", "debian"),
            ("debs.example.com", "debs"),
            ("rpms.example.com", "rpms"),
        ] {
            build.arg(format!("--mirror=https://{host}={url}/{place}"));
        }
        build.arg(format!(
            "--mirror=apps.example.com=http://{}",
            self.registry.address
        ));
        build
            .current_dir(&self.directory)
            .env("XDG_CACHE_HOME", crate::bundle::lasting_store());
        build
    }
}
