//! Copying a bundle's charts into a site's registry, as `helm push` would.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, Bundle, Chart, Descriptor, Digest, oci};
use serde::Serialize;
use serde_json::json;

use crate::{
    fetch::chart,
    net::{Endpoint, Network, Repository},
};

#[derive(Debug, Serialize)]
pub struct PushedChart {
    pub chart: String,
    /// What `helm pull` takes.
    pub reference: String,
    pub digest: Digest,
    /// False if the registry had it already.
    pub changed: bool,
}

/// Each becomes `charts/NAME:VERSION`.
pub fn push_charts(bundle: &Bundle, to: &Endpoint, network: &Network) -> Result<Vec<PushedChart>> {
    let mut charts = BTreeMap::new();
    for chart in bundle
        .lock()
        .addons
        .iter()
        .filter_map(|addon| addon.chart.as_ref())
    {
        let other = charts.insert((&chart.name, &chart.version), chart);
        ensure!(
            other.is_none_or(|other| other.archive.digest == chart.archive.digest),
            "two charts differ and are both {} {}; give one another version",
            chart.name,
            chart.version
        );
    }
    let archives = Mutex::new(BTreeMap::new());
    let keep = |blob: &Blob, file| {
        archives
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(*blob, file);
        Ok(())
    };
    bundle.unpack(
        |blob| charts.values().any(|it| it.archive.blob() == *blob),
        |_| tempfile::tempfile(),
        keep,
        |_| {},
    )?;
    let archives = archives
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner);
    let push = |chart: &Chart| {
        let archive = archives
            .get(&chart.archive.blob())
            .context("the bundle lacks it")?;
        publish(chart, archive, to, network)
    };
    charts
        .into_values()
        .map(|chart| push(chart).with_context(|| format!("pushing the chart {}", chart.name)))
        .collect()
}

fn publish(chart: &Chart, archive: &File, to: &Endpoint, network: &Network) -> Result<PushedChart> {
    let repository = Repository::at(
        network,
        to,
        &format!("/charts/{}", chart.name.to_lowercase()),
    );
    let config =
        json!({"apiVersion": "v2", "name": chart.name, "version": chart.version}).to_string();
    let describe = |media_type: &str, Blob { digest, size }| Descriptor {
        media_type: media_type.to_owned(),
        size,
        digest,
    };
    let manifest = oci::artifact_of(
        describe(chart::CONFIG, Blob::of(config.as_bytes())),
        [describe(chart::CONTENT, chart.archive.blob())].into_iter(),
    );
    let (digest, tag) = (Digest::of(&manifest), chart::tag(&chart.version));
    let changed = repository.digest_of(&tag)? != Some(digest);
    if changed {
        let mut file = tempfile::tempfile()?;
        file.write_all(config.as_bytes())?;
        repository.put_blob(Digest::of(&config), &file, None)?;
        repository.put_blob(chart.archive.digest, archive, None)?;
        repository
            .put_manifest(&tag, oci::MANIFEST, &manifest)?
            .success()?;
    }
    Ok(PushedChart {
        chart: chart.name.clone(),
        reference: format!("oci://{}/{}:{tag}", to.host(), repository.name),
        digest,
        changed,
    })
}
