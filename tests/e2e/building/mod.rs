//! The connected side, against real artifacts, a real registry and other people's tools.

mod registries;
mod reproducing;
mod review;
mod vendors;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use kbundle_tests::{Output, Run, kbundle_bin, outside_tools, standard_bundle};
use serde_json::Value;
use tempfile::TempDir;

/// A directory with the standard bundle's manifest and lock, and its store.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let directory = TempDir::new_in(standard()).unwrap();
        for name in ["kbundle.toml", "kbundle.lock"] {
            fs::copy(standard().join(name), directory.path().join(name)).unwrap();
        }
        Self(directory)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A script in which `$STANDARD` is the standard bundle, and kbundle and the outside tools are on the path.
    fn script(&self, script: &str) -> Command {
        let tools = outside_tools();
        let path = format!("{}/usr/bin:{}", tools.display(), env::var("PATH").unwrap());
        let script = format!("kbundle() {{ \"$KBUNDLE\" \"$@\"; }}; {script}");
        let mut bash = Command::new("bash");
        bash.args(["-euo", "pipefail", "-c", &script, "bash"])
            .current_dir(&self.0);
        bash.env("PATH", path)
            .env("KBUNDLE", kbundle_bin())
            .env("TOOLS", tools);
        bash.env("STANDARD", standard_bundle())
            .env("XDG_CACHE_HOME", standard().join("cache"));
        bash.env("DOCKER_CONFIG", self.path("docker"))
            .env("SYFT_CHECK_FOR_APP_UPDATE", "false");
        bash
    }

    #[track_caller]
    fn sh(&self, script: &str) -> Output {
        self.script(script).run()
    }

    #[track_caller]
    fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.sh(script).text()).unwrap()
    }

    /// Replaces the manifest's list of images.
    fn list_images(&self, entries: &str) {
        let manifest = fs::read_to_string(standard().join("kbundle.toml")).unwrap();
        let changed = manifest.replace("[\"busybox:1.37\"]", &format!("[{entries}]"));
        assert_ne!(changed, manifest);
        fs::write(self.path("kbundle.toml"), changed).unwrap();
    }
}

fn standard() -> &'static Path {
    standard_bundle().parent().unwrap()
}

/// The entry of `kbundle inspect --json` for an image.
#[track_caller]
fn image<'a>(inspected: &'a Value, repository: &str) -> &'a Value {
    let images = inspected["contents"]["image"].as_array().unwrap();
    images
        .iter()
        .find(|image| image["repository"] == repository)
        .unwrap()
}
