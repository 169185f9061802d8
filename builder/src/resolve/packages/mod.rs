//! Finds the OS packages that some names need, with the distributions' own tools.

mod apt;
mod dnf;
pub mod rpm;
mod source;

use anyhow::{Result, bail, ensure};
use kbundle_bundles::{Package, PackageFormat, Platform, names};
use kbundle_manifests::{Source, manifest::PackageRequest};

use crate::builder::Builder;

impl Builder<'_> {
    /// The named packages and all that they depend on, by name.
    pub(crate) fn resolve_packages(
        &self,
        manifest: &Source,
        request: &PackageRequest,
        platform: Platform,
    ) -> Result<Vec<Package>> {
        let _task = self.observer.task(
            &format!("Resolving packages for {}", request.distribution),
            None,
        );
        let mut packages = match request.format {
            PackageFormat::Deb => apt::resolve(self, manifest, request, platform)?,
            PackageFormat::Rpm => dnf::resolve(self, manifest, request, platform)?,
        };
        for package in &packages {
            let checked = names::WORD
                .check(&package.name)
                .and(names::LINE.check(&package.version))
                .and(names::LINE.check(&package.file.source));
            checked.map_err(anyhow::Error::msg)?;
        }
        // A host is asked by name whether it has a package, which a virtual one never shows.
        if let Some(name) = request
            .names
            .iter()
            .find(|&name| packages.iter().all(|it| it.name != *name))
        {
            bail!(
                "no package is named {name}; if that is a virtual one, name a package that provides it"
            );
        }
        packages.sort_by(|a, b| (&a.name, &a.version).cmp(&(&b.name, &b.version)));
        packages.dedup_by(|a, b| a.file.digest == b.file.digest);
        Ok(packages)
    }

    /// What a tool is told for an upstream URL: its mirror's, if it has one.
    fn reachable(&self, upstream: &str) -> Result<String> {
        ensure!(
            !self.network.is_offline(),
            "it needs {upstream}, and --offline forbids that"
        );
        Ok(self.network.get(upstream).url)
    }
}
