//! Copying a bundle's images.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    io::{self, Read, Seek},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, bail};
use kbundle_bundles::{
    Blob, Bundle, Digest,
    published::{Document, Published},
};
use serde::Serialize;

use crate::{
    builder::concurrently,
    net::{Endpoint, Network, Repository},
    progress::Observer,
};

#[derive(Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pushed {
    /// Its name in the bundle.
    pub image: String,
    /// Its name in the registry.
    pub reference: String,
    pub digest: Digest,
    /// Those of upstream's index and manifest digests that the registry now serves.
    pub upstream_digests: BTreeSet<Digest>,
    /// False if the registry had it already.
    pub changed: bool,
}

/// Pushes every image, blobs before manifests, so that no tag ever names a partial image.
pub fn push(
    bundle: &Bundle,
    to: &Endpoint,
    network: &Network,
    observer: &dyn Observer,
) -> Result<Vec<Pushed>> {
    let images = Published::all(&bundle.lock().images);
    check_names(&images, to)?;
    let repository = |name: &str| Repository::at(network, to, name);

    let placements = images.iter().flat_map(|it| {
        it.blobs()
            .map(|blob| (blob, it.first().repository.as_str()))
    });
    let placements = Vec::from_iter(BTreeSet::from_iter(placements));
    let present = concurrently(&placements, |(blob, name)| {
        repository(name).has_blob(blob.digest)
    })?;
    let mut lacking = BTreeMap::<_, Vec<_>>::new();
    for ((blob, name), _) in placements
        .into_iter()
        .zip(present)
        .filter(|(_, present)| !present)
    {
        lacking.entry(blob).or_default().push(repository(name));
    }

    let task = observer.task(
        &format!("Pushing to {to}"),
        Some(lacking.keys().map(|it| it.size).sum()),
    );
    let upload = |blob: &Blob, file: &File| -> Result<()> {
        let mut twin = None;
        for repository in lacking.get(blob).into_iter().flatten() {
            (repository.put_blob(blob.digest, file, twin))
                .with_context(|| format!("pushing to {}", repository.name))?;
            if twin.replace(&repository.name).is_none() {
                task.advance(blob.size);
            }
        }
        Ok(())
    };
    let current = concurrently(&images, |image| {
        is_current(&repository(&image.first().repository), image)
    })?;
    let due = images.iter().zip(current).filter(|(_, current)| !current);
    let due = Vec::from_iter(due.map(|(image, _)| image));
    let documents = unpack(bundle, &due, &lacking.keys().copied().collect(), upload)?;
    drop(task);

    concurrently(&images, |image| {
        let target = Target {
            repository: repository(&image.first().repository),
            documents: &documents,
        };
        target
            .publish(image, to)
            .with_context(|| format!("pushing {}", image.name))
    })
}

/// Whether the registry has its tag and its manifests, so that its pack need not be decoded for them.
fn is_current(repository: &Repository, image: &Published) -> Result<bool> {
    let Some(tag) = &image.first().tag else {
        return Ok(false);
    };
    // An index that the registry rejected is offered again.
    let top = image.upstream_index().unwrap_or_else(|| image.top());
    if repository.digest_of(tag)? != Some(top.descriptor.digest) {
        return Ok(false);
    }
    for digest in image.manifests().map(|it| it.descriptor.digest) {
        if repository.digest_of(&digest.to_string())? != Some(digest) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Registries' names are dropped, as containerd expects of a mirror, so two images could meet.
fn check_names(images: &[Published], to: &Endpoint) -> Result<()> {
    let mut taken = HashMap::new();
    for image in images {
        let Some(tag) = &image.first().tag else {
            continue;
        };
        let name = format!("{}:{tag}", to.name_of(&image.first().repository));
        if let Some(other) = taken.insert(name.clone(), image)
            && other.top().descriptor != image.top().descriptor
        {
            bail!(
                "{} and {} would both become {name}; put them in separate bundles and prefixes",
                other.name,
                image.name
            );
        }
    }
    Ok(())
}

/// Hands each of `blobs` to `upload` once it is verified, and returns upstream's documents.
fn unpack(
    bundle: &Bundle,
    images: &[&Published],
    blobs: &BTreeSet<Blob>,
    upload: impl Fn(&Blob, &File) -> Result<()> + Sync,
) -> Result<HashMap<Digest, Vec<u8>>> {
    let documents = images
        .iter()
        .flat_map(|it| it.manifests().chain(it.upstream_index()));
    let wanted: BTreeSet<_> = documents
        .filter(|it| it.made.is_none())
        .map(|it| it.descriptor.blob())
        .collect();
    let (documents, failure) = (Mutex::new(HashMap::new()), Mutex::new(None));
    let keep = |blob: &Blob, mut file: File| {
        if wanted.contains(blob) {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
            documents
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(blob.digest, bytes);
        }
        upload(blob, &file).map_err(|error| {
            failure
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert(error);
            io::Error::other("the upload failed")
        })
    };
    let is_wanted = |blob: &Blob| blobs.contains(blob) || wanted.contains(blob);
    let unpacked = bundle.unpack(is_wanted, |_| tempfile::tempfile(), keep, |_| {});
    if let Some(failure) = failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
        return Err(failure);
    }
    unpacked?;
    Ok(documents
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner))
}

struct Target<'a> {
    repository: Repository<'a>,
    documents: &'a HashMap<Digest, Vec<u8>>,
}

impl Target<'_> {
    fn publish(&self, image: &Published, to: &Endpoint) -> Result<Pushed> {
        let mut changed = false;
        let mut require = |outcome| match outcome {
            Outcome::Present => Ok(()),
            Outcome::Stored => {
                changed = true;
                Ok(())
            }
            Outcome::Rejected(error) => Err(error),
        };
        let mut upstream_digests = BTreeSet::new();
        for manifest in image.manifests() {
            require(self.put(&manifest, None)?)?;
            upstream_digests.extend(
                manifest
                    .made
                    .is_none()
                    .then_some(manifest.descriptor.digest),
            );
        }
        let mut top = image.top();
        // Many registries reject an index unless they have every platform and attestation in it.
        if let Some(index) = image.upstream_index()
            && let outcome @ (Outcome::Present | Outcome::Stored) = self.put(&index, None)?
        {
            require(outcome)?;
            upstream_digests.insert(index.descriptor.digest);
            top = index;
        }
        let tag = image.first().tag.as_deref();
        require(self.put(&top, tag)?)?;

        let digest = top.descriptor.digest;
        let suffix = tag.map_or_else(|| format!("@{digest}"), |tag| format!(":{tag}"));
        let reference = format!("{}/{}{suffix}", to.host(), self.repository.name);
        Ok(Pushed {
            image: image.name.clone(),
            reference,
            digest,
            upstream_digests,
            changed,
        })
    }

    fn put(&self, Document { descriptor, made }: &Document, tag: Option<&str>) -> Result<Outcome> {
        let reference = tag.map_or_else(|| descriptor.digest.to_string(), str::to_owned);
        if self.repository.digest_of(&reference)? == Some(descriptor.digest) {
            return Ok(Outcome::Present);
        }
        let bytes = made.as_ref().or(self.documents.get(&descriptor.digest));
        let bytes = bytes.context("the bundle lacks its manifest")?;
        let response = self
            .repository
            .put_manifest(&reference, &descriptor.media_type, bytes)?;
        let is_rejection = matches!(response.status().as_u16(), 400 | 404 | 415 | 422);
        match response.success() {
            Ok(_) => Ok(Outcome::Stored),
            Err(error) if is_rejection => Ok(Outcome::Rejected(error)),
            Err(error) => Err(error),
        }
    }
}

enum Outcome {
    Present,
    Stored,
    Rejected(anyhow::Error),
}
