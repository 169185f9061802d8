//! Pinning add-ons, and finding the images that they need.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kbundle_addons::{
    ClusterFacts, Document, Found, ObjectName, answers, apis, documents, helm, operators,
};
use kbundle_bundles::{Addon, Artifact, Binary, Chart, ImageReference, Pinned};
use kbundle_manifests::manifest::{AddonRequest, ChartRequest, Program};
use semver::Version;

use super::{Resolver, kustomize};
use crate::fetch::{chart::same_version, download::WrongChecksum, pinned::Reading};

impl Resolver<'_> {
    pub(super) fn addons(&self, kubernetes: &Version, binaries: &[Binary]) -> Result<Vec<Addon>> {
        let mut addons = Vec::new();
        for request in &self.manifest.addons {
            addons.push(
                self.addon(request, &addons, kubernetes, binaries)
                    .with_context(|| format!("add-on {}", request.name))?,
            );
        }
        Ok(addons)
    }

    fn addon(
        &self,
        request: &AddonRequest,
        earlier: &[Addon],
        kubernetes: &Version,
        binaries: &[Binary],
    ) -> Result<Addon> {
        let helms = &Vec::from_iter(binaries.iter().filter(|it| it.name == Program::Helm.name()));
        let old = self
            .old
            .and_then(|old| old.addons.iter().find(|it| it.name == request.name));
        let moves = self.moves(|name| name == request.name);
        let request = &request.completed(old.filter(|_| !moves));
        let pin = |source: &String| match source.strip_prefix(kustomize::SCHEME) {
            Some(path) if self.manifest.source.resolve(path).exists() => {
                self.kustomized(path, binaries)
            }
            _ => self.pin(&request.name, source, Reading::Text),
        };
        let mut manifests = Vec::new();
        for source in &request.manifests {
            manifests.extend(self.listed(source, old)?);
        }
        let mut addon = Addon {
            name: request.name.clone(),
            namespace: request.namespace.clone(),
            pod_network: request.pod_network,
            network_policy: request.network_policy,
            allow_pulls: request.allow_pulls,
            excluded: request.excluded.clone(),
            chart: request
                .chart
                .as_ref()
                .map(|chart| self.chart(&request.name, chart, old.and_then(|it| it.chart.as_ref())))
                .transpose()?,
            values: request.values.iter().map(pin).collect::<Result<_>>()?,
            manifests: manifests.iter().map(pin).collect::<Result<_>>()?,
            images: old.map(|it| it.images.clone()).unwrap_or_default(),
            mentions: old.map(|it| it.mentions.clone()).unwrap_or_default(),
            apis: old.map(|it| it.apis.clone()).unwrap_or_default(),
        };
        let arguments = helm::template_arguments(&addon, kubernetes, earlier);
        let renders_alike = addon.chart.is_none()
            || (self.old.is_some_and(|old| {
                helm::template_arguments(&addon, &old.kubernetes, &old.addons) == arguments
            }) && self
                .old_binaries(Program::Helm)
                .any(|it| helms.contains(&it)));
        if old == Some(&addon) && renders_alike && !moves {
            return Ok(addon);
        }
        self.may_pin([format!("add-on {}, as it now is,", addon.name)])?;
        let mut rendered = self.render(&addon, &arguments, helms)?;
        let own_apis = Vec::from_iter(apis(&rendered).iter().map(|api| helm::api_argument(api)));
        if addon.chart.is_some() && !own_apis.is_empty() {
            // Once its own CRDs are in the cluster, a chart may make more.
            rendered.extend(self.render(&addon, &[arguments, own_apis].concat(), helms)?);
        }
        let mut found = Found::among(&rendered, &addon.excluded)?;
        found.mentions.extend(operators::started(&addon, &found));
        let doubt = operators::doubt(&rendered, &found).filter(|_| addon.excluded.is_empty());
        for warning in doubt.into_iter().chain(operators::on_request(&found)) {
            self.builder
                .observer
                .warn(&format!("add-on {}: {warning}", addon.name));
        }
        (addon.images, addon.mentions, addon.apis) =
            (found.images, found.mentions, apis(&rendered));
        Ok(addon)
    }

    /// The files that `source` stands for: a directory's, in the order of their paths.
    fn listed(&self, source: &str, old: Option<&Addon>) -> Result<Vec<String>> {
        let (source, mut files) = (source.trim_end_matches('/'), Vec::new());
        let Some(path) = source
            .strip_prefix("file:")
            .map(|path| self.manifest.source.resolve(path))
            .filter(|path| !path.is_file())
        else {
            return Ok(vec![source.to_owned()]);
        };
        let kustomized = source.replacen("file:", kustomize::SCHEME, 1);
        if kustomize::file_in(&path).is_some() {
            return Ok(vec![kustomized]);
        } else if !path.exists() {
            let pins = old.into_iter().flat_map(|old| &old.manifests);
            files.extend(pins.map(|pin| pin.source.clone()).filter(|it| {
                *it == kustomized || format!("{it}/").starts_with(&format!("{source}/"))
            }));
            ensure!(!files.is_empty(), "{} does not exist", path.display());
            return Ok(files);
        }
        let mut walk = ignore::WalkBuilder::new(&path);
        for entry in walk
            .standard_filters(false)
            .hidden(true)
            .follow_links(true)
            .sort_by_file_name(Ord::cmp)
            .build()
        {
            let entry = entry?;
            let is_manifest = entry.path().extension().is_some_and(|it| {
                ["yaml", "yml", "json"]
                    .iter()
                    .any(|known| it.eq_ignore_ascii_case(known))
            });
            if is_manifest && entry.path().is_file() {
                files.push(format!(
                    "{source}/{}",
                    entry.path().strip_prefix(&path)?.display()
                ));
            }
        }
        ensure!(
            !files.is_empty(),
            "{} holds no .yaml, .yml or .json file",
            path.display()
        );
        Ok(files)
    }

    fn chart(&self, addon: &str, request: &ChartRequest, old: Option<&Chart>) -> Result<Chart> {
        let (repository, name, version) = match request {
            ChartRequest::Named {
                repository,
                name,
                version,
            } => (repository, name, version.as_deref()),
            ChartRequest::At(source) => {
                let archive = self.pin(addon, source, Reading::Chart)?;
                return match old.filter(|old| old.archive == archive && old.repository.is_none()) {
                    Some(old) => Ok(old.clone()),
                    None => self
                        .builder
                        .describe_chart(None, archive)
                        .with_context(|| source.clone()),
                };
            }
        };
        let answers = |chart: &Chart| {
            chart.repository.as_ref() == Some(repository)
                && chart.name == *name
                && version.is_none_or(|it| same_version(it, &chart.version))
        };
        if let Some(old) = old.filter(|old| answers(old) && !self.moves(|name| name == addon)) {
            return Ok(old.clone());
        }
        self.may_pin([format!("the chart {name}")])?;
        let (source, expected) = self.builder.locate_chart(repository, name, version)?;
        if self.builder.is_mirrored_repository(repository) {
            self.note_mirror_only_pin(addon.to_owned());
        }
        kbundle_bundles::names::LINE
            .check(&source)
            .map_err(anyhow::Error::msg)?;
        ensure!(
            !source.contains(['@', '?']),
            "the repository's URL for it holds credentials; download it, and give its path as `chart`"
        );
        let blob = self
            .builder
            .fetch_source(&self.manifest.source, &source, Reading::Bytes, expected)
            .map_err(|error| match error.is::<WrongChecksum>() && !source.starts_with("oci:") {
                true => anyhow!("{error:#}; if the index is out of date, pin the archive as it is with chart = \"{source}\""),
                false => error,
            })?;
        let chart = self
            .builder
            .describe_chart(Some(repository.clone()), Pinned::new(source, blob))?;
        ensure!(
            answers(&chart),
            "the repository serves {} {} in its place",
            chart.name,
            chart.version
        );
        Ok(chart)
    }

    fn render(
        &self,
        addon: &Addon,
        arguments: &[String],
        helms: &[&Binary],
    ) -> Result<Vec<Document>> {
        self.builder
            .fill_pins(&self.manifest.source, Artifact::Addon(addon))?;
        let text = |pin: &Pinned| {
            let name = pin.source.trim_start_matches("file:");
            ClusterFacts::sample()
                .fill(&self.builder.stored_text(pin.blob(), name)?)
                .with_context(|| name.to_owned())
        };
        let Some(chart) = &addon.chart else {
            let read = |pin: &Pinned| {
                documents(&text(pin)?)
                    .with_context(|| pin.source.trim_start_matches("file:").to_owned())
            };
            let all = addon
                .manifests
                .iter()
                .map(read)
                .collect::<Result<Vec<_>>>()?
                .concat();
            ensure!(!all.is_empty(), "its manifests hold no object");
            let unnamed = all
                .iter()
                .flat_map(|it| &it.objects)
                .find(|it| it["metadata"]["name"].is_null());
            if let Some(object) = unnamed {
                bail!(
                    "{} has only a generateName, and could not be found again; give it a name",
                    ObjectName::of(object)
                );
            }
            return Ok(all);
        };
        let version = &helms.first().context("the bundle has no Helm")?.version;
        let program = match self.helm.get() {
            Some(program) => program,
            None => {
                let copy = self.runnable(Program::Helm, version, helms)?;
                self.helm.get_or_init(|| copy)
            }
        };
        let values: Vec<_> = addon.values.iter().map(text).collect::<Result<_>>()?;
        let archive = self.builder.store.path(chart.archive.digest);
        helm::render_both(program, arguments, &archive, &values).map_err(|error| {
            anyhow!(
                "{error:#}\nIf it lacks a value that only the site has, such as a password, give a placeholder in `values`, \
                 and the real one under [addon.{}] in hosts.toml",
                addon.name
            )
        })
    }
}

/// Each name that looks like an image must be among the `bundled`, unless the manifest excludes it.
pub(super) fn check_mentions(addons: &[Addon], bundled: &[String]) -> Result<()> {
    let (mut undecided, mut seen) = (String::new(), BTreeSet::new());
    for addon in addons {
        for mention @ ImageReference { image, place, .. } in &addon.mentions {
            if !bundled.iter().any(|it| answers(mention, it)) && seen.insert(image) {
                // Pasted as it is, a name that lacks its end must fail, and not stand for `latest`.
                let (end, advice) = operators::missing_part(mention).unwrap_or_default();
                undecided += &format!("  \"{image}{end}\", # {}: {place}{advice}\n", addon.name);
            }
        }
    }
    ensure!(
        undecided.is_empty(),
        "add-ons seem to start these images by themselves, and the bundle would lack them:\nimages = [\n{undecided}]\n\
         Put that list above the manifest's first table, or join it with its own. \
         A name that is no image, or is never used, goes in its add-on's `exclude-images` instead"
    );
    Ok(())
}
