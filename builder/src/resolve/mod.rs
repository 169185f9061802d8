//! From a manifest to a lock. A pin stays for as long as the manifest allows it.

mod addons;
mod binaries;
pub mod images;
mod kubeadm;
mod kustomize;
pub(crate) mod packages;
mod placed;

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Digest, Lock, Recipe};
use kbundle_manifests::{
    Manifest,
    manifest::{KubernetesVersion, Program},
};
use semver::Version;

use crate::{
    builder::Builder,
    fetch::{local::Layouts, programs::KUBERNETES_RELEASES},
    image_names::{name_of, selects},
    review::diff,
};

/// What may happen to the pins of an existing lock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Pins {
    /// Nothing: a lock that does not match the manifest is [`Stale`].
    Frozen,
    /// They stay, and what the manifest adds or changes is resolved.
    Keep,
    /// Those with these names move.
    Update(Vec<String>),
    UpdateAll,
}

#[derive(Debug, thiserror::Error)]
#[error("the lock does not match the manifest; run `kbundle lock`\n  {}", .0.join("\n  "))]
pub struct Stale(pub Vec<String>);

/// A local image is not the pinned one.
#[derive(Debug, thiserror::Error)]
#[error(
    "{path} differs from its pin\n  expected {expected}\n  found    {found}\nIf it was rebuilt on purpose, run `kbundle lock --update {image}`"
)]
pub struct Rebuilt {
    path: String,
    image: String,
    expected: Digest,
    found: Digest,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "nothing named {0:?} is locked; name `kubernetes`, a program such as `containerd`, an image, an add-on, a file, a hook or `packages`"
)]
pub struct UnknownName(String);

pub struct Resolver<'a> {
    builder: &'a Builder<'a>,
    manifest: &'a Manifest,
    old: Option<&'a Lock>,
    pins: &'a Pins,
    layouts: Layouts,
    /// The new pins that only a mirror vouches for.
    mirror_only_pins: Mutex<BTreeSet<String>>,
    /// One copy that can run, for all charts.
    helm: std::sync::OnceLock<tempfile::TempPath>,
}

impl Builder<'_> {
    pub fn resolve(&self, manifest: &Manifest, old: Option<&Lock>, pins: &Pins) -> Result<Lock> {
        let resolver = Resolver {
            builder: self,
            manifest,
            old,
            pins,
            layouts: Layouts::default(),
            mirror_only_pins: Mutex::default(),
            helm: Default::default(),
        };
        resolver.check_names()?;
        let kubernetes = resolver.kubernetes()?;
        let binaries = resolver.binaries(&kubernetes)?;
        let kubeadm_images = resolver.kubeadm_images(&kubernetes, &binaries)?;
        let addons = resolver.addons(&kubernetes, &binaries)?;
        let images = resolver.images(&kubeadm_images, &addons)?;
        let mut lock = Lock {
            manifest: old.and_then(|old| old.manifest.clone()),
            format: Lock::FORMAT,
            name: manifest.name.clone(),
            version: manifest.version.clone(),
            kubernetes,
            platforms: manifest.platforms.clone(),
            recipe: match old {
                Some(old) if *pins != Pins::UpdateAll => old.recipe.clone(),
                _ => Recipe::NAME.to_owned(),
            },
            kubeadm_images,
            binaries,
            images,
            addons,
            packages: resolver.packages()?,
            files: resolver.files()?,
            hooks: resolver.hooks()?,
        };
        // A lock that would otherwise stay as it is gives the bytes that it has always given.
        if *pins != Pins::Frozen && (old != Some(&lock) || *pins == Pins::UpdateAll) {
            lock.manifest = Some(manifest.carried.clone());
        }
        lock.check()?;
        if let Some(old) = old.filter(|old| *pins == Pins::Frozen && **old != lock) {
            return Err(Stale(diff(old, &lock).iter().map(ToString::to_string).collect()).into());
        }

        let mirror_only_pins = resolver
            .mirror_only_pins
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        if !mirror_only_pins.is_empty() {
            let mut names = Vec::from_iter(mirror_only_pins);
            if names.len() > 20 {
                let more = names.split_off(20).len();
                names.push(format!("and {more} more"));
            }
            let names = names.join(", ");
            self.observer.warn(&format!(
                "these new pins rest on a mirror's word alone: {names}"
            ));
        }
        Ok(lock)
    }
}

impl Resolver<'_> {
    fn kubernetes(&self) -> Result<Version> {
        let wanted = &self.manifest.kubernetes;
        let pinned = self
            .old
            .map(|old| &old.kubernetes)
            .filter(|it| wanted.allows(it));
        let minor = match (wanted, pinned) {
            (KubernetesVersion::Exact(version), _) => return Ok(version.clone()),
            (_, Some(version)) if !self.moves_program(Program::Kubeadm) => {
                return Ok(version.clone());
            }
            (KubernetesVersion::Minor(minor), _) => minor,
        };
        self.may_pin([format!("Kubernetes 1.{minor}")])?;
        let url = format!("{KUBERNETES_RELEASES}/stable-1.{minor}.txt");
        let text = (self.builder.network.text(&url))
            .with_context(|| format!("finding the newest Kubernetes 1.{minor}"))?;
        let newest = text.trim().trim_start_matches('v').parse().ok();
        newest
            .filter(|it| wanted.allows(it))
            .with_context(|| format!("{url} does not name a version 1.{minor}"))
    }

    /// Called with what has no pin, before anything is fetched for it.
    fn may_pin(&self, unpinned: impl IntoIterator<Item = String>) -> Result<()> {
        let reasons = Vec::from_iter(unpinned.into_iter().map(|it| format!("{it} is not pinned")));
        ensure!(
            *self.pins != Pins::Frozen || reasons.is_empty(),
            Stale(reasons)
        );
        Ok(())
    }

    fn note_mirror_only_pin(&self, name: String) {
        self.mirror_only_pins
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(name);
    }

    fn moves(&self, is_named: impl Fn(&str) -> bool) -> bool {
        match self.pins {
            Pins::Frozen | Pins::Keep => false,
            Pins::Update(names) => names.iter().any(|name| is_named(name)),
            Pins::UpdateAll => true,
        }
    }

    fn moves_program(&self, program: Program) -> bool {
        self.moves(|name| names_program(name, program))
    }

    fn check_names(&self) -> Result<()> {
        let (Pins::Update(names), Some(old)) = (self.pins, self.old) else {
            return Ok(());
        };
        let listed = self.manifest.images.iter().chain(&self.manifest.lvscare);
        let images = old
            .images
            .iter()
            .map(name_of)
            .chain(listed.map(|it| it.name.clone()));
        let images: Vec<_> = images.collect();
        for name in names {
            let is_known = self
                .manifest
                .programs
                .keys()
                .any(|it| names_program(name, *it))
                || images.iter().any(|image| selects(name, image))
                || name == "packages"
                || old.artifacts().any(|artifact| artifact.name() == *name);
            ensure!(is_known, UnknownName(name.clone()));
        }
        Ok(())
    }
}

/// kubeadm, the kubelet and kubectl share a version, so they move together.
fn names_program(name: &str, program: Program) -> bool {
    let named = if name == "kubernetes" {
        Some(Program::Kubeadm)
    } else {
        Program::named(name)
    };
    named.is_some_and(|named| named == program || named.is_kubernetes() && program.is_kubernetes())
}
