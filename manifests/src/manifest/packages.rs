//! `[packages]`: OS packages, by release of a distribution.

use std::collections::{BTreeMap, BTreeSet};

use kbundle_bundles::{Audience, PackageFormat, names};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{
    fields::{audience, check},
    location::url_or_file,
};
use crate::{Error, Source, schema::shapes};

const DEB_FAMILY: [&str; 2] = ["debian", "ubuntu"];
const RPM_FAMILY: [&str; 8] = [
    "almalinux",
    "amzn",
    "centos",
    "fedora",
    "ol",
    "openeuler",
    "rhel",
    "rocky",
];

#[derive(Debug, Clone)]
pub struct PackageRequest {
    pub distribution: String,
    pub format: PackageFormat,
    pub names: BTreeSet<String>,
    pub only: Audience,
    /// For apt, each is `URL SUITE COMPONENT…` or [`Self::DEFAULT`]. For dnf, a URL, `file:DIRECTORY` or `iso:PATH`.
    pub from: Vec<String>,
    /// A file of keys that vouch for the repositories, besides the distribution's own.
    pub keyring: Option<String>,
}

impl PackageRequest {
    /// Stands for the distribution's own repositories.
    pub const DEFAULT: &str = "default";
}

/// A list of names, or a table.
pub(super) type Entry = toml::Value;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Table {
    names: BTreeSet<String>,
    #[serde(default)]
    #[schemars(with = "shapes::OneOrMore")]
    from: Vec<String>,
    /// Keys that vouch for the repositories.
    keyring: Option<String>,
    #[schemars(with = "Option<shapes::Only>")]
    only: Option<Vec<String>>,
}

pub(super) fn resolve(
    entries: BTreeMap<String, Spanned<Entry>>,
    source: &Source,
) -> Result<Vec<PackageRequest>, Error> {
    entries
        .into_iter()
        .map(|(distribution, entry)| {
            check(source, entry, |entry| {
                request(distribution.to_lowercase(), entry)
            })
        })
        .collect()
}

fn request(distribution: String, mut entry: Entry) -> Result<PackageRequest, String> {
    names::DISTRIBUTION.check(&distribution)?;
    let format = match distribution.split(':').next().unwrap_or_default() {
        id if DEB_FAMILY.contains(&id) => PackageFormat::Deb,
        id if RPM_FAMILY.contains(&id) => PackageFormat::Rpm,
        id => {
            return Err(format!(
                "kbundle has no packages for {id}; it knows {}",
                [&DEB_FAMILY[..], &RPM_FAMILY].concat().join(", ")
            ));
        }
    };
    if let Some(from) = entry.get_mut("from").filter(|from| from.is_str()) {
        *from = vec![from.clone()].into();
    }
    let table = match entry {
        Entry::Array(_) => entry.try_into().map(|names| Table {
            names,
            ..Table::default()
        }),
        _ => entry.try_into(),
    };
    let Table {
        names,
        mut from,
        keyring,
        only,
    } = table.map_err(|error| {
        format!(
            r#"{}; write a list of names, or {{ names = […], from = […] }}"#,
            error.message()
        )
    })?;
    names.iter().try_for_each(|name| names::WORD.check(name))?;
    if names.is_empty() {
        return Err("name a package, or remove this entry".to_owned());
    }
    match format {
        PackageFormat::Deb if from.is_empty() => from.push(PackageRequest::DEFAULT.to_owned()),
        PackageFormat::Deb => from.iter().try_for_each(|line| check_apt_line(line))?,
        PackageFormat::Rpm if from.is_empty() => {
            return Err(r#"say where they are: { names = […], from = ["DIRECTORY", "https://REPOSITORY" or "PATH.iso"] }"#.to_owned());
        }
        PackageFormat::Rpm => {
            from = from
                .iter()
                .map(|text| rpm_source(text))
                .collect::<Result<_, _>>()?
        }
    }
    Ok(PackageRequest {
        distribution,
        format,
        names,
        only: audience(only)?,
        from,
        keyring,
    })
}

fn check_apt_line(line: &str) -> Result<(), String> {
    let words: Vec<_> = line.split_whitespace().collect();
    match words[..] {
        [PackageRequest::DEFAULT] => Ok(()),
        [url, _, ..] if url.starts_with("http") && !line.contains(['[', '#']) => {
            names::LINE.check(line).and(url_or_file(url).map(drop))
        }
        _ => Err(
            r#"a repository is "URL SUITE COMPONENT…", or "default" for the distribution's own"#
                .to_owned(),
        ),
    }
}

fn rpm_source(text: &str) -> Result<String, String> {
    let source = url_or_file(text.trim_start_matches("iso:").trim_end_matches('/'))?;
    Ok(match source.strip_prefix("file:") {
        Some(path) if text.starts_with("iso:") || path.to_lowercase().ends_with(".iso") => {
            format!("iso:{path}")
        }
        _ => source,
    })
}
