//! Kustomize directories. The lock pins what the bundle's own kubectl makes of one.

use std::{
    collections::BTreeSet,
    io::Cursor,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Binary, Pinned};
use kbundle_manifests::{Source, manifest::Program};

use super::Resolver;
use crate::{
    fetch::{download::Expected, tools::run},
    net::url,
};

pub const SCHEME: &str = "kustomize:";

/// The file that makes a directory Kustomize's.
pub fn file_in(directory: &Path) -> Option<PathBuf> {
    let names = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
    names
        .into_iter()
        .map(|name| directory.join(name))
        .find(|it| it.is_file())
}

impl Resolver<'_> {
    pub(super) fn kustomized(&self, written: &str, binaries: &[Binary]) -> Result<Pinned> {
        let directory = std::path::absolute(self.manifest.source.resolve(written))?;
        check_is_local(&directory, &mut BTreeSet::new())?;
        let pinned = Vec::from_iter(
            binaries
                .iter()
                .filter(|it| it.name == Program::Kubectl.name()),
        );
        let version = &pinned.first().context("the bundle has no kubectl")?.version;
        let (program, home) = (
            self.runnable(Program::Kubectl, version, &pinned)?,
            tempfile::tempdir()?,
        );
        let mut kubectl = Command::new(&program);
        kubectl
            .env_clear()
            .env("HOME", home.path())
            .arg("kustomize")
            .arg(directory);
        let text = run(kubectl, "kubectl")
            .with_context(|| format!("running `kubectl kustomize {written}`"))?;
        let blob = self
            .builder
            .copy_in(|| Ok(Cursor::new(text)), Expected::Nothing, written)?;
        Ok(Pinned::new(format!("{SCHEME}{written}"), blob))
    }
}

/// kubectl would fetch a remote base each time, past the lock and the mirrors.
fn check_is_local(directory: &Path, seen: &mut BTreeSet<PathBuf>) -> Result<()> {
    let Some(file) = file_in(directory) else {
        return Ok(());
    };
    if !seen.insert(file.canonicalize()?) {
        return Ok(());
    }
    let settings = kbundle_manifests::yaml::value(Source::read(&file)?.text())
        .with_context(|| file.display().to_string())?;
    let lists = ["resources", "bases", "components", "patches"].map(|key| settings[key].as_array());
    let entries = lists.into_iter().flatten().flatten();
    // These may also hold YAML in place of a path.
    let others = [
        "configurations",
        "crds",
        "generators",
        "patchesJson6902",
        "patchesStrategicMerge",
        "replacements",
        "transformers",
        "validators",
    ];
    let others = others
        .iter()
        .filter_map(|key| settings[key].as_array())
        .flatten();
    let others = others
        .filter_map(path_in)
        .filter(|it| !it.contains(['\n', '{']));
    for entry in entries.filter_map(path_in).chain(others) {
        let path = directory.join(entry);
        ensure!(
            path.exists(),
            "{} names {}, which is not on this machine; save what is remote beside it",
            file.display(),
            if entry.contains("://") {
                url::shown(entry)
            } else {
                entry.to_owned()
            }
        );
        check_is_local(&path, seen)?;
    }
    Ok(())
}

fn path_in(entry: &serde_json::Value) -> Option<&str> {
    entry.as_str().or(entry["path"].as_str())
}
