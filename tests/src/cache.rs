//! The lab's directory outside the checkout: pieces that the set-up made, and scratch space.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
    sync::Once,
};

use tempfile::TempDir;

use crate::Run;

pub fn root() -> PathBuf {
    env::var_os("KBUNDLE_LAB_CACHE").map_or_else(|| "/var/cache/kbundle-lab".into(), PathBuf::from)
}

pub fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("setup")
        .join(name)
}

pub fn require_root() {
    let user = Command::new("id").arg("-u").run().text();
    assert!(user == "0", "the lab needs root: run tests/run");
}

pub fn install_packages() {
    static INSTALLED: Once = Once::new();
    require_root();
    INSTALLED.call_once(|| {
        Command::new(script("lab-packages")).run().success();
    });
}

/// The directory that a recipe and its arguments make, from the cache if it is there.
pub fn piece(recipe: &[&str]) -> PathBuf {
    install_packages();
    let mut command = Command::new(script("piece"));
    command.args(recipe).env("KBUNDLE_LAB_CACHE", root());
    let made = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(
        made.status.success(),
        "the lab's set-up failed at {recipe:?}"
    );
    String::from_utf8(made.stdout).unwrap().trim_end().into()
}

/// A temporary directory on the pieces' file system. If it outlives its process, a later one removes it.
pub fn scratch() -> TempDir {
    let all = root().join("scratch");
    let own = all.join(process::id().to_string());
    fs::create_dir_all(&own).unwrap();
    for entry in fs::read_dir(&all).unwrap().flatten() {
        if !Path::new("/proc").join(entry.file_name()).exists() {
            // Another process may be removing it too.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    TempDir::new_in(own).unwrap()
}
