//! Renders charts with the site's values, to find the images that the bundle lacks before anything changes.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use kbundle_addons::{Document, Found, helm, names_image};
use kbundle_bundles::{Blob, Bundle, Platform};

use super::filled;
use crate::{
    Problem,
    site::{Due, Site},
    supply::Supply,
};

pub const REMEDY: &str = "change the add-on's values in the inventory, or add the images to the manifest and build again";

/// On the operator's machine, where the media and its platform allow. What is left is for a control plane to do.
pub async fn here(site: &mut Site<'_>, supply: &Supply<'_>) {
    let native =
        Platform::from_machine(std::env::consts::ARCH).filter(|_| cfg!(target_os = "linux"));
    let helm = site
        .lock
        .binaries
        .iter()
        .find(|it| it.name == "helm" && Some(it.platform) == native);
    let (Some(media), Some(helm)) = (supply.media, helm.and_then(|it| it.files.first())) else {
        return;
    };
    let charts = site
        .addons
        .iter()
        .filter(|due| due.is_unrehearsed)
        .flat_map(|due| due.addon.files());
    let mut blobs: Vec<_> = charts.map(|it| it.blob()).collect();
    if blobs.is_empty() {
        return;
    }
    blobs.push(helm.blob());
    let Ok(directory) = unpack(media, &blobs) else {
        return;
    };
    for place in 0..site.addons.len() {
        let due = &site.addons[place];
        if !due.is_unrehearsed {
            continue;
        }
        let problem = match render(site, due, directory.path(), helm.blob()).await {
            // A delta lacks the files, or this machine runs no program from there.
            Err(error) if error.chain().any(|cause| cause.is::<io::Error>()) => continue,
            Err(error) => {
                let cause = due
                    .values
                    .scrub(&format!("add-on {}: {error:#}", due.addon.name));
                Some(Problem::new(
                    "addon",
                    cause,
                    "correct its values in the inventory",
                ))
            }
            Ok(rendered) => {
                shortfall(site, due, &rendered).map(|cause| Problem::new("images", cause, REMEDY))
            }
        };
        site.problems.extend(problem);
        site.addons[place].is_unrehearsed = false;
    }
}

fn unpack(media: &Bundle, blobs: &[Blob]) -> Result<tempfile::TempDir> {
    let directory = tempfile::tempdir()?;
    let create = |blob: &Blob| fs::File::create(directory.path().join(blob.digest.hex()));
    let keep = |_: &Blob, file: fs::File| file.set_permissions(Permissions::from_mode(0o700));
    media.unpack(|blob| blobs.contains(blob), create, keep, |_| {})?;
    Ok(directory)
}

async fn render(
    site: &Site<'_>,
    due: &Due<'_>,
    directory: &Path,
    helm: Blob,
) -> Result<Vec<Document>> {
    let path = |blob: Blob| directory.join(blob.digest.hex());
    let chart = fs::canonicalize(path(
        due.addon
            .chart
            .as_ref()
            .context("it is no chart")?
            .archive
            .blob(),
    ))?;
    let mut values = Vec::new();
    for file in &due.addon.values {
        values.push(filled(site, &file.source, &fs::read(path(file.blob()))?)?);
    }
    values.extend(due.values.texts.iter().map(|text| text.expose().to_owned()));
    let (program, arguments) = (
        path(helm),
        helm::template_arguments(due.addon, &site.lock.kubernetes, &site.lock.addons),
    );
    tokio::task::spawn_blocking(move || helm::render_both(&program, &arguments, &chart, &values))
        .await?
}

/// What would keep the rendered objects from running offline.
pub fn shortfall(site: &Site, due: &Due, rendered: &[Document]) -> Option<String> {
    let bundled = site.lock.images.iter().flat_map(|image| {
        let digests = image.index.iter().chain([&image.manifest]);
        digests
            .map(|it| format!("{}@{}", image.repository, it.digest))
            .chain([image.name()])
    });
    let bundled: Vec<_> = bundled.collect();
    let lines: Vec<_> = match Found::among(rendered, &due.addon.excluded) {
        Err(error) => vec![error.to_string()],
        Ok(found) => {
            let lacking = found
                .images
                .iter()
                .chain(&found.mentions)
                .filter(|it| !bundled.iter().any(|image| names_image(&it.image, image)));
            let pulls = found
                .pulls
                .iter()
                .filter(|_| !due.addon.allow_pulls && site.inventory.registry.is_none());
            let lacking = lacking
                .map(|it| format!("{} needs {}, which the bundle lacks", it.place, it.image));
            lacking
                .chain(pulls.map(|it| format!("{}: {}", it.place, it.why)))
                .collect()
        }
    };
    let cause = format!(
        "with the site's values, add-on {} would not run offline:\n{}",
        due.addon.name,
        lines.join("\n")
    );
    (!lines.is_empty()).then(|| due.values.scrub(&cause))
}
