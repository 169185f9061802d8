//! Pinning what hosts get besides programs and images: files, hooks and OS packages.

use anyhow::{Context, Result};
use kbundle_bundles::{Digest, PackageSet, Pinned, SiteFile, SiteHook};

use super::Resolver;
use crate::fetch::{download::Expected, pinned::Reading};

impl Resolver<'_> {
    /// A local file is part of the manifest, so its pin follows it. `owner` is the name that `--update` takes.
    pub(super) fn pin(&self, owner: &str, source: &str, reading: Reading) -> Result<Pinned> {
        let artifacts = self
            .old
            .into_iter()
            .flat_map(|old| old.artifacts())
            .filter(|it| it.name() == owner);
        let old = artifacts
            .flat_map(|artifact| artifact.pins())
            .find(|pin| pin.source == source);
        let path = source
            .strip_prefix("file:")
            .map(|path| self.manifest.source.resolve(path));
        if !path.is_some_and(|path| path.exists()) {
            match old.filter(|_| !self.moves(|name| name == owner)) {
                Some(old) => return Ok(old.clone()),
                None => self.may_pin([source.to_owned()])?,
            }
        }
        if self.builder.network.is_mirrored(source) {
            self.note_mirror_only_pin(owner.to_owned());
        }
        let blob =
            self.builder
                .fetch_source(&self.manifest.source, source, reading, Expected::Nothing)?;
        Ok(Pinned::new(source.to_owned(), blob))
    }

    pub(super) fn files(&self) -> Result<Vec<SiteFile>> {
        let files = self.manifest.files.iter().map(|file| {
            let content = self
                .pin(&file.to, &file.from, Reading::Bytes)
                .with_context(|| format!("file {}", file.to))?;
            Ok(SiteFile {
                to: file.to.clone(),
                mode: file.mode,
                only: file.only.clone(),
                content,
            })
        });
        files.collect()
    }

    pub(super) fn hooks(&self) -> Result<Vec<SiteHook>> {
        let hooks = self.manifest.hooks.iter().map(|hook| {
            let script = self
                .pin(&hook.name, &hook.script, Reading::Text)
                .with_context(|| format!("hook {}", hook.name))?;
            Ok(SiteHook {
                name: hook.name.clone(),
                when: hook.when,
                only: hook.only.clone(),
                script,
            })
        });
        hooks.collect()
    }

    /// A set's packages must fit one another, so they stay or move as one.
    pub(super) fn packages(&self) -> Result<Vec<PackageSet>> {
        let mut sets = Vec::new();
        for request in &self.manifest.packages {
            for &platform in &self.manifest.platforms {
                let mut set = PackageSet {
                    distribution: request.distribution.clone(),
                    platform,
                    format: request.format,
                    only: request.only.clone(),
                    names: request.names.clone(),
                    from: request.from.clone(),
                    keyring: None,
                    packages: Vec::new(),
                };
                let old = self
                    .old
                    .into_iter()
                    .flat_map(|old| &old.packages)
                    .find(|old| {
                        (&old.distribution, old.platform, &old.names, &old.from)
                            == (&set.distribution, platform, &set.names, &set.from)
                    });
                let keys = request
                    .keyring
                    .as_ref()
                    .map(|path| std::fs::read(self.manifest.source.resolve(path)));
                // Like any local source, the file need not be at hand for a rebuild.
                set.keyring =
                    keys.and_then(|keys| keys.map(Digest::of).ok().or_else(|| old?.keyring));
                let old = old.filter(|old| {
                    old.keyring == set.keyring && old.keyring.is_some() == request.keyring.is_some()
                });
                let what = format!("the packages for {} ({platform})", set.distribution);
                set.packages = match old
                    .filter(|_| !self.moves(|name| name == "packages" || name == set.distribution))
                {
                    Some(old) => old.packages.clone(),
                    None => {
                        self.may_pin([format!("the list of {what}")])?;
                        self.builder
                            .resolve_packages(&self.manifest.source, request, platform)
                            .context(what)?
                    }
                };
                sets.push(set);
            }
        }
        Ok(sets)
    }
}
