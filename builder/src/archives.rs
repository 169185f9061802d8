//! Packs image archives into a bundle that has nothing else, for `kbundle load`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Bundle, Image, Level, Lock, Platform, Recipe};
use kbundle_manifests::manifest::ImageName;

use crate::{
    builder::{Builder, concurrently},
    fetch::{image_source::ImageSource, local::Layouts},
    net::Network,
    pack::BuildOptions,
    progress::Observer,
    resolve::images::describe,
    store::Store,
};

const PLATFORMS: [Platform; 2] = [Platform::Amd64, Platform::Arm64];

/// The bundle lies in `scratch`. `name` is for archives that hold one image.
pub fn pack_archives(
    paths: &[PathBuf],
    name: Option<&ImageName>,
    scratch: &Path,
    observer: &dyn Observer,
) -> Result<Bundle> {
    let (store, network, layouts) = (
        &Store::open(scratch)?,
        &Network::offline(observer),
        Layouts::default(),
    );
    let builder = Builder {
        store,
        network,
        observer,
    };
    let mut named = Vec::new();
    for path in paths {
        let shown = path.display();
        let found = layouts
            .names(path, || Ok(store.temporary()?.into_file()))
            .with_context(|| format!("reading {shown}"))?;
        ensure!(!found.is_empty(), "{shown} holds no image");
        ensure!(
            name.is_none() || found.len() == 1,
            "{shown} holds several images, and --name is for one"
        );
        for own in found {
            let unnamed = || {
                format!(
                    "{shown} has an image without a full name: save it by its name, or alone and give --name"
                )
            };
            named.push((path, name.cloned().or(own).with_context(unnamed)?));
        }
    }
    let read = concurrently(&named, |(path, name)| {
        builder
            .each_platform(&layouts, path, name)
            .with_context(|| name.to_string())
    })?;
    let mut images = BTreeMap::new();
    for image in read.concat() {
        if images
            .entry((image.name(), image.platform))
            .or_insert(image.clone())
            .config
            != image.config
        {
            bail!(
                "two different images are named {}: load one of them",
                image.name()
            );
        }
    }
    let lock = Lock {
        format: Lock::FORMAT,
        name: "loaded".to_owned(),
        version: "0".to_owned(),
        kubernetes: semver::Version::new(0, 0, 0),
        platforms: PLATFORMS.into(),
        recipe: Recipe::NAME.to_owned(),
        kubeadm_images: Vec::new(),
        manifest: None,
        binaries: Vec::new(),
        images: images.into_values().collect(),
        addons: Vec::new(),
        packages: Vec::new(),
        files: Vec::new(),
        hooks: Vec::new(),
    };
    lock.check()?;
    let output = &scratch.join("loaded.kb");
    let options = BuildOptions {
        output,
        level: Level::Fast,
        split: None,
        since: None,
    };
    builder.assemble(&lock, &options, |_| Ok(()))?;
    Ok(Bundle::open(output)?)
}

impl Builder<'_> {
    /// An archive often lists platforms whose layers it lacks, so one that can be read is enough.
    fn each_platform(
        &self,
        layouts: &Layouts,
        path: &Path,
        name: &ImageName,
    ) -> Result<Vec<Image>> {
        let read = |platform| {
            describe(
                &ImageSource::local(self, layouts, path, name.clone(), platform)?,
                name,
                platform,
            )
        };
        match PLATFORMS.map(read) {
            [Err(amd64), Err(arm64)] if format!("{amd64:#}") == format!("{arm64:#}") => Err(amd64),
            [Err(amd64), Err(arm64)] => bail!("for amd64, {amd64:#}\nfor arm64, {arm64:#}"),
            results => {
                results
                    .iter()
                    .filter_map(|it| it.as_ref().err())
                    .for_each(|error| self.observer.detail(&format!("{name}: {error:#}")));
                Ok(results.into_iter().flatten().collect())
            }
        }
    }
}
