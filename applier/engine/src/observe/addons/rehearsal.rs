//! Renders add-ons before anything changes, to find what they would delete and what would not work.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kbundle_addons::{Document, Found, Pull, answers, documents, helm};
use kbundle_bundles::{Addon, Blob, Bundle, Pinned, Platform};
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    kube::admission::NETWORK_POLICY_REMEDY,
    model::{DesiredState, Node, PendingAddon, RuntimeKind},
    render::mirrors,
};
use kbundle_protocol::{ReadBlob, RenderChart};

use super::values::filled;
use crate::{bundle_source::BundleSource, fleet::Fleet};

const REMEDY: &str = "change the add-on's values in the inventory, or add the images to the manifest and build again";

/// Takes files from the media or else a control plane's store, and runs Helm here or else on a control plane.
pub struct Renderer<'a> {
    desired: &'a DesiredState<'a>,
    fleet: &'a Fleet<'a>,
    directory: Option<tempfile::TempDir>,
    helm: Option<Blob>,
    /// Why the last control plane that was asked could not help.
    pub refusal: Cell<Option<anyhow::Error>>,
}

impl<'a> Renderer<'a> {
    pub fn new(desired: &'a DesiredState<'a>, source: &BundleSource, fleet: &'a Fleet<'a>) -> Self {
        let native =
            Platform::from_machine(std::env::consts::ARCH).filter(|_| cfg!(target_os = "linux"));
        let has_chart = desired.addons.iter().any(|due| due.addon.chart.is_some());
        let helm = desired
            .lock
            .binaries
            .iter()
            .find(|it| has_chart && it.name == "helm" && Some(it.platform) == native);
        let helm = helm.and_then(|it| Some(it.files.first()?.blob()));
        let files = desired.addons.iter().flat_map(|due| due.addon.files());
        let blobs = Vec::from_iter(files.map(Pinned::blob).chain(helm));
        // Damaged media are reported by their own check.
        let directory = source.media.and_then(|media| unpack(media, &blobs).ok());
        Self {
            desired,
            fleet,
            directory,
            helm,
            refusal: Cell::default(),
        }
    }

    fn unpacked(&self, blob: Blob) -> Option<PathBuf> {
        Some(self.directory.as_ref()?.path().join(blob.digest.hex())).filter(|path| path.exists())
    }

    fn control_planes(&self) -> impl Iterator<Item = &'a Node<'a>> {
        self.desired
            .nodes
            .iter()
            .filter(|node| node.is_control_plane() && node.config().managed)
    }

    async fn read(&self, file: &Pinned) -> Result<Option<Vec<u8>>> {
        if let Some(path) = self.unpacked(file.blob()) {
            return Ok(Some(fs::read(path)?));
        }
        for node in self.control_planes() {
            let call = ReadBlob { blob: file.blob() };
            match self.fleet.agent(node.id()).call(call).await {
                Ok(digits) => return Ok(Some(hex::decode(digits.expose())?)),
                Err(error) => self.refusal.set(Some(error.context(node.name.to_string()))),
            }
        }
        Ok(None)
    }

    /// The files as this cluster gets them. `None` if one is not at hand.
    pub async fn texts(&self, files: &[Pinned]) -> Result<Option<Vec<String>>> {
        let mut texts = Vec::new();
        for file in files {
            let Some(bytes) = self.read(file).await? else {
                return Ok(None);
            };
            texts.push(filled(self.desired, &file.source, &bytes)?);
        }
        Ok(Some(texts))
    }

    pub async fn manifests(&self, addon: &Addon) -> Result<Option<Vec<Document>>> {
        let Some(texts) = self.texts(&addon.manifests).await? else {
            return Ok(None);
        };
        let parsed = addon
            .manifests
            .iter()
            .zip(&texts)
            .map(|(file, text)| documents(text).with_context(|| file.source.clone()));
        Ok(Some(parsed.collect::<Result<Vec<_>>>()?.concat()))
    }

    /// All that an installation and an upgrade would make. `None` if that must wait for the delivery.
    pub async fn render(&self, due: &PendingAddon<'_>) -> Result<Option<Vec<Document>>> {
        let (addon, lock) = (due.addon, self.desired.lock);
        let Some(chart) = &addon.chart else {
            return self.manifests(addon).await;
        };
        let Some(mut texts) = self.texts(&addon.values).await? else {
            return Ok(None);
        };
        let Some(archive) = self.read(&chart.archive).await? else {
            return Ok(None);
        };
        texts.extend(due.values.texts.iter().map(|text| text.expose().to_owned()));
        let arguments = helm::template_arguments(addon, &lock.kubernetes, &lock.addons);
        match self.here(&arguments, &archive, &texts).await? {
            Some(rendered) => Ok(Some(rendered)),
            None => self.on_a_control_plane(&arguments, &archive, &texts).await,
        }
    }

    async fn here(
        &self,
        arguments: &[String],
        archive: &[u8],
        values: &[String],
    ) -> Result<Option<Vec<Document>>> {
        let Some(program) = self.helm.and_then(|helm| self.unpacked(helm)) else {
            return Ok(None);
        };
        let (chart, arguments, values) = (
            std::path::absolute(program.with_file_name("chart"))?,
            arguments.to_vec(),
            values.to_vec(),
        );
        fs::write(&chart, archive)?;
        match tokio::task::spawn_blocking(move || {
            helm::render_both(&program, &arguments, &chart, &values)
        })
        .await?
        {
            // This machine runs no program from there.
            Err(error) if error.chain().any(|cause| cause.is::<io::Error>()) => Ok(None),
            rendered => rendered.map(Some),
        }
    }

    /// With the Helm that it has now.
    async fn on_a_control_plane(
        &self,
        arguments: &[String],
        archive: &[u8],
        values: &[String],
    ) -> Result<Option<Vec<Document>>> {
        for node in self
            .control_planes()
            .filter(|node| node.facts().receipt.generation.is_some())
        {
            let render = async |arguments: Vec<String>| {
                let call = RenderChart {
                    arguments,
                    values: values.iter().cloned().map(Into::into).collect(),
                };
                self.fleet
                    .agent(node.id())
                    .send(call, archive, Duration::from_secs(600))
                    .await
            };
            let printed = match render(arguments.to_vec()).await {
                Ok(printed) => printed,
                // It may have no Helm.
                Err(error) => {
                    self.refusal.set(Some(error.context(node.name.to_string())));
                    continue;
                }
            };
            ensure!(
                printed.success,
                "Helm can't render it: {}",
                helm::complaint(printed.errors.expose())
            );
            let mut all = documents(printed.output.expose())?;
            all.extend(
                documents(render(helm::as_upgrade(arguments)).await?.output.expose())
                    .unwrap_or_default(),
            );
            return Ok(Some(all));
        }
        Ok(None)
    }
}

fn unpack(media: &Bundle, blobs: &[Blob]) -> Result<tempfile::TempDir> {
    let directory = tempfile::tempdir()?;
    let create = |blob: &Blob| fs::File::create(directory.path().join(blob.digest.hex()));
    let keep = |_: &Blob, file: fs::File| file.set_permissions(Permissions::from_mode(0o700));
    let carried = media.carried();
    media.unpack(
        |blob| blobs.contains(blob) && carried.contains(blob),
        create,
        keep,
        |_| {},
    )?;
    Ok(directory)
}

/// What would not work in this cluster.
pub fn problems(desired: &DesiredState, due: &PendingAddon, rendered: &[Document]) -> Vec<Problem> {
    let lacking = due
        .has_values
        .then(|| shortfall(desired, due, rendered))
        .flatten();
    let mut names = rendered.iter().flat_map(Document::names);
    let policy = names.find(|it| {
        it.kind == "NetworkPolicy"
            && it.group == "networking.k8s.io"
            && desired.refuses_network_policies()
    });
    let unenforced = policy.map(|policy| {
        let cause = format!(
            "add-on {} has {policy}, which the default pod network would not enforce",
            due.addon.name
        );
        Problem::new(
            Check::NetworkPolicy,
            cause,
            format!("leave it out with the add-on's values, or {NETWORK_POLICY_REMEDY}"),
        )
    });
    lacking
        .map(|cause| Problem::new(Check::Images, cause, REMEDY))
        .into_iter()
        .chain(unenforced)
        .chain(unserved(desired, due, rendered))
        .collect()
}

/// Its containers that ask a registry even for an image that their node has.
pub fn pulls(due: &PendingAddon, rendered: &[Document]) -> BTreeSet<Pull> {
    let found = Found::among(rendered, &due.addon.excluded)
        .ok()
        .filter(|_| !due.addon.allow_pulls);
    found.map(|it| it.pulls).unwrap_or_default()
}

/// A blocker if such a container may land on a containerd that cannot be pointed at the node's registry.
fn unserved(desired: &DesiredState, due: &PendingAddon, rendered: &[Document]) -> Option<Problem> {
    let mut nodes = desired
        .selected()
        .filter(|node| node.runtime.kind != RuntimeKind::Named);
    let (node, why) = nodes.find_map(|node| Some((node, mirrors::obstacle(node)?)))?;
    let pulls = String::from_iter(
        pulls(due, rendered)
            .iter()
            .map(|it| format!("\n{}: {}", it.place, it.why)),
    );
    let cause = format!(
        "add-on {} has pods that always pull, and this node cannot serve them, as {why}:{pulls}",
        due.addon.name
    );
    let remedy = "give them `imagePullPolicy: IfNotPresent`, or set `config_path` in containerd; if its own mirrors have the images, set `allow-pulls = true` for the add-on";
    (!pulls.is_empty())
        .then(|| Problem::new(Check::Images, due.values.scrub(&cause), remedy).on(&node.name))
}

/// What would keep the rendered objects from running offline.
fn shortfall(desired: &DesiredState, due: &PendingAddon, rendered: &[Document]) -> Option<String> {
    let bundled = desired
        .lock
        .images
        .iter()
        .chain(desired.loaded_images())
        .flat_map(|image| {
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
                .filter(|it| !bundled.iter().any(|image| answers(it, image)));
            lacking
                .map(|it| format!("{} needs {}, which the bundle lacks", it.place, it.image))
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
