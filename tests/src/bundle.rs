//! The kbundle under test, and the bundles that it builds from the lab's artifacts.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use crate::{Run, Upstream, cache};

pub fn kbundle_bin() -> PathBuf {
    let path = env::var_os("KBUNDLE_BIN")
        .expect("KBUNDLE_BIN must name the kbundle to test: run tests/run");
    path::absolute(path).unwrap()
}

/// The program of the first release.
pub fn first_release() -> PathBuf {
    cache::piece(&["released", crate::first_manual::FIRST_RELEASE]).join("kbundle")
}

/// The bundle of [`Upstream::start`]'s versions, built once per process. Copy it before changing it.
/// Its manifest, its lock and its store (`cache`) lie beside it.
pub fn standard_bundle() -> &'static Path {
    static BUNDLE: OnceLock<PathBuf> = OnceLock::new();
    BUNDLE.get_or_init(|| {
        let upstream = Upstream::start();
        let directory = cache::scratch().keep();
        upstream.cached_build_command(&directory).run().success();
        std::os::unix::fs::symlink(lasting_store(), directory.join("cache")).unwrap();
        directory.join("bundle.kb")
    })
}

/// Builds a bundle of this Kubernetes version from a manifest that `edit` has changed, with further flags.
pub fn bundle_with(
    kubernetes: &str,
    edit: impl FnOnce(String) -> String,
    flags: &[&str],
) -> PathBuf {
    let upstream = Upstream::start_with(kubernetes, 1);
    let directory = cache::scratch().keep();
    let mut build = upstream.cached_build_command(&directory);
    fs::write(directory.join("kbundle.toml"), edit(upstream.manifest())).unwrap();
    build.args(flags).run().success();
    directory.join("bundle.kb")
}

pub fn bundle_of(kubernetes: &str) -> PathBuf {
    bundle_with(kubernetes, |manifest| manifest, &[])
}

pub(crate) fn lasting_store() -> PathBuf {
    cache::root().join("builder")
}

impl Upstream {
    /// Like [`Self::build_command`], with a lasting store that has the packs ready.
    pub fn cached_build_command(&self, directory: &Path) -> Command {
        let mut build = self.build_command(directory);
        build.env("XDG_CACHE_HOME", lasting_store());
        build
    }

    /// Writes [`Self::manifest`] into `directory`, and gives the command that builds `bundle.kb` there, with
    /// a store of its own.
    pub fn build_command(&self, directory: &Path) -> Command {
        fs::write(directory.join("kbundle.toml"), self.manifest()).unwrap();
        let mut build = Command::new(kbundle_bin());
        build
            .args(["build", "-f", "kbundle.toml", "-o", "bundle.kb"])
            .args(self.mirror_flags());
        build
            .current_dir(directory)
            .env("XDG_CACHE_HOME", directory.join("cache"));
        build
    }
}
