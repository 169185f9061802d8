//! Writing artifacts out: images as an OCI layout, and the rest as files.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{
    Addon, Artifact, Blob, Bundle, Lock, Pinned, Platform,
    oci::{self, Link},
    published::Published,
};
use kbundle_manifests::lock_text;
use tempfile::NamedTempFile;

use crate::{
    image_names::{name_of, selects},
    progress::Observer,
};

/// The artifacts with this name. `images` stands for every image.
pub fn select<'a>(
    lock: &'a Lock,
    name: &str,
    platform: Option<Platform>,
) -> Result<Vec<Artifact<'a>>> {
    let is_named = |artifact: &Artifact| match artifact {
        Artifact::Binary(binary) => binary.name == name,
        Artifact::Image(image) => name == "images" || selects(name, &name_of(image)),
        _ => artifact.name() == name,
    };
    let on_platform = |artifact: &Artifact| {
        platform
            .zip(artifact.platform())
            .is_none_or(|(wanted, own)| wanted == own)
    };
    let selected: Vec<_> = lock
        .artifacts()
        .filter(is_named)
        .filter(on_platform)
        .collect();
    ensure!(
        !selected.is_empty(),
        "the bundle has no such artifact as {name:?}; `kbundle inspect` lists them"
    );
    let mut binaries = selected
        .iter()
        .filter(|it| matches!(it, Artifact::Binary(_)));
    ensure!(
        binaries.nth(1).is_none(),
        "the bundle has {name} for several platforms; choose with --platform"
    );
    Ok(selected)
}

/// Fills `directory`, which must be new or empty. It appears once everything in it is verified.
pub fn extract(
    bundle: &Bundle,
    artifacts: &[Artifact],
    directory: &Path,
    observer: &dyn Observer,
) -> Result<()> {
    fill(directory, |root| {
        write_artifacts(bundle, artifacts, root, observer)
    })
}

/// Like [`extract`], for the manifest and the lock, from which the next bundle can be made.
pub fn extract_manifest(lock: &Lock, directory: &Path) -> Result<()> {
    let manifest = lock
        .manifest
        .as_ref()
        .context("this bundle carries no manifest, since its lock is from an earlier kbundle")?;
    fill(directory, |root| {
        fs::write(root.join("kbundle.toml"), manifest)?;
        Ok(fs::write(root.join("kbundle.lock"), lock_text(lock)?)?)
    })
}

fn fill(directory: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_free = fs::read_dir(directory).map_or(!directory.exists(), |mut it| it.next().is_none());
    ensure!(
        is_free,
        "{} exists and is not an empty directory; choose another",
        directory.display()
    );
    let target = std::path::absolute(directory)?;
    let staging = (tempfile::Builder::new().prefix(".kbundle-"))
        .permissions(Permissions::from_mode(0o777))
        .tempdir_in(target.with_file_name(""))
        .with_context(|| format!("can't write {}", directory.display()))?;
    write(staging.path())?;
    fs::rename(&staging, &target).with_context(|| format!("can't write {}", directory.display()))
}

fn write_artifacts(
    bundle: &Bundle,
    artifacts: &[Artifact],
    root: &Path,
    observer: &dyn Observer,
) -> Result<()> {
    let mut places = BTreeMap::<Blob, Vec<(PathBuf, u32)>>::new();
    let mut images = Vec::new();
    for artifact in artifacts {
        match artifact {
            Artifact::Binary(binary) => {
                for file in &binary.files {
                    places
                        .entry(file.blob())
                        .or_default()
                        .push((root.join(&file.path), 0o755));
                }
            }
            Artifact::Image(image) => images.push(*image),
            _ => {
                let mode = match artifact {
                    Artifact::File(file) => file.mode.0 & 0o644 | 0o600,
                    _ => 0o644,
                };
                for (name, pin) in file_names(*artifact) {
                    places
                        .entry(pin.blob())
                        .or_default()
                        .push((root.join(name), mode));
                }
            }
        }
    }
    for blob in start_layout(root, &Published::all(images))? {
        places
            .entry(blob)
            .or_default()
            .push((blob_path(root, blob), 0o644));
    }

    let task = observer.task(
        "Extracting",
        Some(places.keys().map(|blob| blob.size).sum()),
    );
    let keep = |blob: &Blob, file: NamedTempFile| {
        for (path, mode) in &places[blob] {
            fs::create_dir_all(path.with_file_name(""))?;
            if !path.exists() {
                fs::hard_link(&file, path).or_else(|_| fs::copy(&file, path).map(drop))?;
            }
            fs::set_permissions(path, Permissions::from_mode(*mode))?;
        }
        task.advance(blob.size);
        Ok(())
    };
    bundle.unpack(
        |blob| places.contains_key(blob),
        |_| NamedTempFile::new_in(root),
        keep,
        |_| {},
    )?;
    Ok(())
}

/// The last part of each file's source, numbered where that is not enough to tell them apart.
fn file_names<'a>(artifact: Artifact<'a>) -> Vec<(String, &'a Pinned)> {
    let mut named: Vec<(String, &Pinned)> = Vec::new();
    for (number, pin) in (1..).zip(artifact.pins()) {
        let last = pin
            .source
            .rsplit(['/', ':', '#'])
            .next()
            .unwrap_or_default();
        let name = match artifact {
            Artifact::Addon(Addon {
                chart: Some(chart), ..
            }) if chart.archive == *pin => format!("{}-{}.tgz", chart.name, chart.version),
            Artifact::File(file) => format!("{}-{last}", file.only),
            _ if last.trim_matches('.').is_empty()
                || named.iter().any(|(name, _)| name == last) =>
            {
                format!("{number}-{last}")
            }
            _ => last.to_owned(),
        };
        named.push((name, pin));
    }
    named
}

/// Writes the layout's own files, and returns the blobs that must come from the bundle.
fn start_layout(root: &Path, images: &[Published]) -> io::Result<Vec<Blob>> {
    let (mut links, mut blobs) = (Vec::new(), Vec::new());
    if images.is_empty() {
        return Ok(blobs);
    }
    fs::create_dir_all(root.join("blobs/sha256"))?;
    for image in images {
        let top = image.top();
        let keys = [
            "io.containerd.image.name",
            "org.opencontainers.image.ref.name",
        ];
        let annotations = keys.map(|key| (key.to_owned(), image.name.clone()));
        links.push(Link {
            annotations: Some(annotations.into()),
            ..top.descriptor.clone().into()
        });
        blobs.extend(image.blobs());
        for document in image.manifests().chain([top]) {
            match document.made {
                Some(bytes) => fs::write(blob_path(root, document.descriptor.blob()), bytes)?,
                None => blobs.push(document.descriptor.blob()),
            }
        }
    }
    fs::write(root.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    fs::write(root.join("index.json"), oci::index_of(&links))?;
    Ok(blobs)
}

fn blob_path(root: &Path, blob: Blob) -> PathBuf {
    root.join("blobs/sha256").join(blob.digest.hex())
}
