//! Compares the packages that a host has with those that it must have.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use kbundle_bundles::PackageFormat;
use kbundle_protocol::Packages;

use super::{dpkg, rpm};
use crate::{host::command, store::Store};

pub struct Lacking<'a> {
    pub name: &'a str,
    pub installed: Option<String>,
    pub locked: String,
}

impl fmt::Display for Lacking<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.installed {
            Some(installed) => write!(f, "{} {installed} → {}", self.name, self.locked),
            None => write!(f, "{} {}", self.name, self.locked),
        }
    }
}

pub fn find(packages: &Packages) -> Result<Vec<Lacking<'_>>> {
    let (format, store) = (packages.format, Store::at(packages.store.clone()));
    let names: BTreeSet<_> = crate::trees::tree(packages.named.iter().map(|it| &*it.name));
    let [program, query @ ..] = match format {
        PackageFormat::Deb => dpkg::QUERY,
        PackageFormat::Rpm => rpm::QUERY,
    };
    let mut ask = command::new(program);
    ask.args(query).args(&names);
    // Both fail for a name that they do not know.
    let answer = command::attempt(ask)?.text;

    let mut lacking = Vec::new();
    for name in names {
        let prefix = format!("installed {name} ");
        // There may be several, as of a kernel.
        let installed = answer.lines().filter_map(|line| line.strip_prefix(&prefix));
        let installed = highest(format, installed.map(str::to_owned).collect())?;
        let locked = packages.named.iter().filter(|it| it.name == name);
        let locked = locked.map(|package| match format {
            PackageFormat::Deb => Ok(package.version.clone()),
            PackageFormat::Rpm => rpm::locked_version(&store, package, installed.as_deref()),
        });
        if let Some(locked) = highest(format, locked.collect::<Result<_>>()?)?
            && is_short(format, installed.as_deref(), &locked)?
        {
            lacking.push(Lacking {
                name,
                installed,
                locked,
            });
        }
    }
    Ok(lacking)
}

fn highest(format: PackageFormat, versions: Vec<String>) -> Result<Option<String>> {
    let mut highest = None;
    for version in versions {
        if is_short(format, highest.as_deref(), &version)? {
            highest = Some(version);
        }
    }
    Ok(highest)
}

/// Whether `version` is none, or below `wanted`.
fn is_short(format: PackageFormat, version: Option<&str>, wanted: &str) -> Result<bool> {
    match (version, format) {
        (None, _) => Ok(true),
        (Some(version), _) if version == wanted => Ok(false),
        (Some(version), PackageFormat::Deb) => dpkg::is_below(version, wanted),
        (Some(version), PackageFormat::Rpm) => rpm::is_below(version, wanted),
    }
}
