//! A directory with a manifest and a store of its own.

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use super::{Figure, layout::Layout};
use crate::{Run, Upstream, cache, kbundle_bin, plain_kubeadm::download_programs, standard_bundle};

pub struct Project<'a> {
    upstream: &'a Upstream,
    directory: TempDir,
}

impl<'a> Project<'a> {
    /// With a lock, everything downloaded, and no pack.
    pub fn locked(upstream: &'a Upstream) -> Self {
        let project = Self::empty(upstream);
        project.kbundle("lock").run().success();
        project
    }

    /// As the build of the standard bundle leaves it.
    pub fn built(upstream: &'a Upstream) -> Self {
        let project = Self::empty(upstream);
        let copy = r#"cp "$0/kbundle.lock" .; mkdir cache; cp -al "$0/cache/kbundle" cache"#;
        let standard = standard_bundle().parent().unwrap();
        project.sh(copy).arg(standard).run().success();
        project
    }

    fn empty(upstream: &'a Upstream) -> Self {
        let directory = cache::scratch();
        fs::write(directory.path().join("kbundle.toml"), upstream.manifest()).unwrap();
        Self {
            upstream,
            directory,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn size(&self, name: &str) -> Figure {
        Figure::Bytes(fs::metadata(self.path(name)).unwrap().len())
    }

    pub fn kbundle(&self, arguments: &str) -> Command {
        let rules = self
            .upstream
            .mirror_flags()
            .into_iter()
            .filter(|it| it != "--mirror");
        let mut command = Command::new(kbundle_bin());
        command
            .args(arguments.split(' '))
            .current_dir(&self.directory);
        command.env("XDG_CACHE_HOME", self.path("cache"));
        command.env("KBUNDLE_MIRROR", Vec::from_iter(rules).join(","));
        command
    }

    pub fn sh(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(&self.directory);
        command
    }

    /// Makes the manifest list the layout's images as well as the standard ones.
    pub fn list(&self, layout: &Layout) {
        let from = format!("oci:{}", layout.path().display());
        let mut manifest: toml::Table = self.upstream.manifest().parse().unwrap();
        let entries = layout.names().map(|name| {
            toml::Table::from_iter([
                ("name".into(), name.into()),
                ("from".into(), from.as_str().into()),
            ])
        });
        manifest["images"]
            .as_array_mut()
            .unwrap()
            .extend(entries.map(toml::Value::Table));
        fs::write(self.path("kbundle.toml"), manifest.to_string()).unwrap();
    }

    /// The full name of each image in the lock.
    pub fn images(&self) -> Vec<String> {
        let lock: toml::Table = fs::read_to_string(self.path("kbundle.lock"))
            .unwrap()
            .parse()
            .unwrap();
        let name = |image: &toml::Value| {
            ["repository", "tag"]
                .map(|key| image[key].as_str().unwrap())
                .join(":")
        };
        lock["image"].as_array().unwrap().iter().map(name).collect()
    }

    /// Fills `downloads` with what the baselines pack: programs and layers as upstream serves them.
    pub fn download(&self) {
        download_programs(self.upstream, &self.path("downloads"));
        for image in self.images() {
            self.upstream.pull(&image, &self.path("downloads/images"));
        }
    }
}
