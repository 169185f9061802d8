//! Helm charts: in repositories, in registries and in directories.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::Read,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, Chart, Digest, Pinned, limits, names, oci};
use kbundle_manifests::yaml;
use semver::Version;
use serde::Deserialize;

use super::{compression::decompressed, download::Expected, tar_limits::Fence};
use crate::{
    builder::Builder,
    net::{Repository, url},
};

pub const CONFIG: &str = "application/vnd.cncf.helm.config.v1+json";
pub const CONTENT: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
const EARLY_CONTENT: &str = "application/tar+gzip";

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    entries: HashMap<String, Vec<Option<Entry>>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    version: String,
    #[serde(default)]
    urls: Vec<String>,
    digest: Option<String>,
}

/// Tags cannot hold a plus.
pub fn tag(version: &str) -> String {
    version.replace('+', "_")
}

pub fn same_version(one: &str, other: &str) -> bool {
    one.trim_start_matches('v') == other.trim_start_matches('v')
}

impl Builder<'_> {
    pub(crate) fn is_mirrored_repository(&self, repository: &str) -> bool {
        match repository.strip_prefix("oci://") {
            Some(path) => Repository::source(self.network, path).is_mirror,
            None => self
                .network
                .is_mirrored(&format!("{repository}/index.yaml")),
        }
    }

    /// Where a chart's archive is, and what its repository says that it holds.
    pub(crate) fn locate_chart(
        &self,
        repository: &str,
        name: &str,
        version: Option<&str>,
    ) -> Result<(String, Expected)> {
        if let Some(path) = repository.strip_prefix("oci://") {
            return self
                .locate_in_registry(&format!("{path}/{name}"), &tag(version.unwrap_or_default()));
        }
        let address = format!("{repository}/index.yaml");
        let bytes = self
            .network
            .send(&self.network.get(&address))?
            .success()?
            .bytes(256 << 20)?;
        let index: Index = yaml::extract(&bytes)
            .with_context(|| format!("{address} is not a chart repository's index"))?;
        let entries = index
            .entries
            .get(name)
            .with_context(|| format!("{address} has no chart named {name}"))?;
        let entries = entries.iter().flatten();
        let stable = |entry: &Entry| {
            Version::parse(entry.version.trim_start_matches('v'))
                .ok()
                .filter(|it| it.pre.is_empty())
        };
        let newest = entries
            .clone()
            .filter(|it| stable(it).is_some())
            .max_by_key(|it| stable(it));
        let entry = match version {
            Some(version) => entries
                .clone()
                .find(|entry| same_version(&entry.version, version)),
            None => newest,
        };
        let entry = entry.with_context(|| {
            let newest = newest.map_or("none", |it| &it.version);
            format!("{address} has no such version of {name}; its newest stable one is {newest}")
        })?;
        let location = entry
            .urls
            .first()
            .with_context(|| format!("{address} gives no URL for it"))?;
        if let Some((path, tag)) = location
            .strip_prefix("oci://")
            .and_then(|it| it.rsplit_once(':'))
        {
            return self.locate_in_registry(path, tag);
        }
        let digest = entry
            .digest
            .as_ref()
            .and_then(|it| Digest::from_hex(it.trim_start_matches("sha256:")).ok());
        let expected = digest.map_or(Expected::Nothing, |it| {
            Expected::Checksum(it, "the repository's index")
        });
        Ok((url::join(&address, location), expected))
    }

    fn locate_in_registry(&self, path: &str, tag: &str) -> Result<(String, Expected)> {
        names::REPOSITORY
            .check(path)
            .and(names::TAG.check(tag))
            .map_err(anyhow::Error::msg)?;
        let request = Repository::source(self.network, path).manifest(tag);
        let bytes = self
            .network
            .send(&request)?
            .success()?
            .bytes(limits::DOCUMENT)?;
        let layers = serde_json::from_slice::<oci::Manifest>(&bytes)
            .map(|it| it.layers)
            .unwrap_or_default();
        let layer = layers
            .iter()
            .find(|layer| [CONTENT, EARLY_CONTENT].contains(&&*layer.media_type));
        let layer = layer.with_context(|| format!("{path}:{tag} is not a Helm chart"))?;
        Ok((
            format!("oci://{path}"),
            Expected::Checksum(layer.descriptor().digest, "the registry's manifest"),
        ))
    }

    /// Names a stored archive as its Chart.yaml does.
    pub(crate) fn describe_chart(
        &self,
        repository: Option<String>,
        archive: Pinned,
    ) -> Result<Chart> {
        #[derive(Deserialize)]
        struct Metadata {
            name: String,
            version: String,
        }
        let text = self
            .chart_yaml(archive.blob())
            .context("it is not a Helm chart")?;
        let Metadata { name, version } =
            yaml::extract(text.as_bytes()).context("reading its Chart.yaml")?;
        names::WORD
            .check(&name)
            .and(names::WORD.check(&version))
            .map_err(anyhow::Error::msg)?;
        Ok(Chart {
            name,
            version,
            repository,
            archive,
        })
    }

    fn chart_yaml(&self, archive: Blob) -> Result<String> {
        let mut members = members(self.stored_file(archive)?)?;
        Ok(String::from_utf8(
            members
                .remove("Chart.yaml")
                .context("it has no Chart.yaml")?,
        )?)
    }
}

/// The files in a chart's archive, by their paths below its directory.
pub fn members(archive: impl Read) -> Result<BTreeMap<String, Vec<u8>>> {
    let (fence, mut members) = (Fence::default(), BTreeMap::new());
    for entry in fence
        .archive(decompressed(archive)?.take(8 * limits::TEXT))
        .entries()?
    {
        let mut entry = entry?;
        fence.pass(&entry)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if let Some((_, path)) = path
            .split_once('/')
            .filter(|_| entry.header().entry_type().is_file())
        {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            members.insert(path.to_owned(), bytes);
        }
    }
    Ok(members)
}

/// A directory as Helm would package it, in bytes that depend only on its files' names and contents.
pub fn archive(directory: &Path) -> Result<Vec<u8>> {
    let mut walk = ignore::WalkBuilder::new(directory);
    walk.standard_filters(false)
        .follow_links(true)
        .sort_by_file_name(Ord::cmp);
    // Helm heeds none in a subchart.
    let (rules, _) = ignore::gitignore::Gitignore::new(directory.join(".helmignore"));
    walk.filter_entry(move |entry| {
        entry.file_name() != ".git"
            && !rules
                .matched(entry.path(), entry.path().is_dir())
                .is_ignore()
    });
    let mut tar = tar::Builder::new(Vec::new());
    for entry in walk.build() {
        let entry = entry?;
        let path = entry.path().strip_prefix(directory)?;
        // Helm passes over editors' hidden files among the templates.
        let is_hidden =
            path.starts_with("templates") && entry.file_name().as_encoded_bytes().starts_with(b".");
        if !entry.path().is_file() || is_hidden {
            continue;
        }
        let size = entry.metadata()?.len();
        ensure!(
            tar.get_ref().len() as u64 + size <= limits::TEXT,
            "with {} it is over the limit of 16 MiB; list that in .helmignore",
            path.display()
        );
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(size);
        tar.append_data(
            &mut header,
            Path::new("chart").join(path),
            fs::File::open(entry.path())?.take(size),
        )?;
    }
    Ok(stored_gzip(&tar.into_inner()?))
}

/// Helm wants gzip. A compressor's output changes with its version, so this one stores; the pack is compressed anyway.
fn stored_gzip(plain: &[u8]) -> Vec<u8> {
    let mut gzip = vec![0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];
    for block in plain.chunks(u16::MAX.into()).chain([&[][..]]) {
        let length = block.len() as u16;
        gzip.push(block.is_empty().into());
        gzip.extend([length, !length].into_iter().flat_map(u16::to_le_bytes));
        gzip.extend(block);
    }
    let mut crc = flate2::Crc::new();
    crc.update(plain);
    gzip.extend(
        [crc.sum(), crc.amount()]
            .into_iter()
            .flat_map(u32::to_le_bytes),
    );
    gzip
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Locks pin these bytes, which depend on the crates `tar` and `ignore`.
    #[test]
    fn a_directorys_archive_stays_as_released() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("templates")).unwrap();
        let long = format!("templates/{}.yaml", "n".repeat(120));
        for name in [
            ".helmignore",
            "Chart.yaml",
            "a.bak",
            "templates.txt",
            "templates/.a",
            &long,
        ] {
            fs::write(directory.path().join(name), "*.bak").unwrap();
        }
        let digest = Digest::of(archive(directory.path()).unwrap());
        assert_eq!(digest.short(), "6870174e989b");
    }
}
