//! Installs an add-on from a control plane, with the bundle's Helm or kubectl.

mod borrowed;
mod chart;
mod manifests;
mod ownership;
mod readiness;
mod uninstall;

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail};
use kbundle_addons::{Document, documents, helm};
use kbundle_bundles::Pinned;
use kbundle_planner::{
    addons::{definitions, managers},
    diff::NodeDiff,
    model::{Note, PendingAddon},
};
use kbundle_protocol::{Client, Secret, StageBinaries};
pub use readiness::has_rolled_out;
pub use uninstall::uninstall;

use super::{
    context::{ApplyContext, time_for},
    dns,
    hooks::MARGIN,
};
use crate::{
    clock,
    kube::resources::definition,
    observe::addons::{filled, notes, pruning, rehearsal},
    runner::reword,
    transport::Disconnected,
};

pub struct Installer<'a> {
    run: &'a ApplyContext<'a>,
    diff: &'a NodeDiff<'a>,
    due: &'a PendingAddon<'a>,
}

pub async fn rehearse<'a>(run: &'a ApplyContext<'a>, diff: &'a NodeDiff<'a>) -> Result<()> {
    let generation = diff.artifacts.generation.clone();
    run.agent(diff.node)
        .send(StageBinaries { generation }, &[], time_for(diff))
        .await?;
    for due in run.desired.addons.iter().filter(|due| due.is_unrehearsed) {
        let installer = Installer { run, diff, due };
        let rendered = installer.render().await;
        let mut rendered = rendered
            .map_err(|error| scrubbed(due, error))
            .with_context(|| format!("add-on {}", due.addon.name))?;
        if due.addon.chart.is_some() {
            let upgrade = installer
                .helm(
                    helm::as_upgrade(&installer.template_arguments()),
                    installer.values().await?,
                )
                .await;
            rendered.extend(
                upgrade
                    .and_then(|text| documents(&text))
                    .unwrap_or_default(),
            );
        }
        let mut problems = rehearsal::problems(run.desired, due, &rendered).into_iter();
        if let Some(problem) =
            problems.find(|problem| !problem.check().is_some_and(|it| diff.node.waives(it)))
        {
            bail!("{}\n{}", problem.cause, problem.remedy);
        }
    }
    Ok(())
}

pub async fn install<'a>(
    run: &'a ApplyContext<'a>,
    diff: &'a NodeDiff<'a>,
    due: &'a PendingAddon<'a>,
) -> Result<()> {
    let installed = Installer { run, diff, due }.install().await;
    installed
        .map_err(|error| scrubbed(due, error))
        .with_context(|| format!("add-on {}", due.addon.name))
}

fn scrubbed(due: &PendingAddon, error: anyhow::Error) -> anyhow::Error {
    reword(error, |text| due.values.scrub(text))
}

impl Installer<'_> {
    async fn install(&self) -> Result<()> {
        let (addon, former, api) = (self.due.addon, &self.due.former, self.run.api);
        let began = clock::now_ahead_by(self.diff.node.host.clock.0);
        let mut rendered = self.render().await?;
        let newer = self.newer_definitions(&rendered).await?;
        let corefile = dns::read_corefile(self.run).await?;
        let own = pruning::objects(self.due, &rendered);
        let keys = BTreeSet::from_iter(own.keys().cloned());
        // If this is cut off, any bundle finds the add-on due, and knows all that may have been made.
        let release = addon.chart.as_ref().map(|_| addon.namespace().to_owned());
        let mut note = Note {
            fingerprint: None,
            release,
            is_uninstalled: false,
            is_pod_network: addon.pod_network,
            highest: self.due.highest(self.run.desired.lock),
            ..former.clone()
        };
        match addon.chart {
            Some(_) => self.protect_data(&mut note).await?,
            None => self.note_owners(&own, &mut note).await?,
        }
        notes::write(api, &addon.name, &note).await?;
        rendered.retain(|document| {
            !document
                .names()
                .any(|it| it.is_definition() && newer.contains(&it.name))
        });
        let outcome = match addon.chart {
            Some(_) => self.upgrade_release(&rendered, !newer.is_empty()).await,
            None => self.apply_manifests(&rendered, &note).await,
        };
        match outcome {
            Err(error) if error.is::<Disconnected>() => return Err(error),
            Err(error) => bail!("{error:#}{}", self.explain(&rendered, began).await),
            Ok(()) => self.prune(&keys, &mut note).await?,
        }
        dns::take_up_corefile(self.run, corefile).await?;
        let version = addon.chart.as_ref().map(|chart| chart.version.clone());
        let done = Note {
            fingerprint: Some(self.due.fingerprint),
            has_run: true,
            version,
            ..note
        };
        notes::write(api, &addon.name, &done).await
    }

    fn manager(&self) -> String {
        managers::of_addon(&self.due.addon.name)
    }

    /// The CRDs to leave as they are. An earlier add-on of this run may have brought a later form than the plan saw.
    async fn newer_definitions(&self, rendered: &[Document]) -> Result<BTreeSet<String>> {
        let mut newer = self.due.pruning.newer_definitions.clone();
        for (key, new) in pruning::objects(self.due, rendered) {
            if key.kind() == "CustomResourceDefinition"
                && !(self.due.addon.chart.is_some() && self.due.installed.contains(&key))
                && let Some(live) = self.run.api.find(&definition(key.name())).await?
                && definitions::is_older(new, &live)
            {
                newer.insert(key.name().to_owned());
            }
        }
        Ok(newer)
    }

    async fn render(&self) -> Result<Vec<Document>> {
        let addon = self.due.addon;
        if addon.chart.is_some() {
            return documents(
                &self
                    .helm(self.template_arguments(), self.values().await?)
                    .await?,
            );
        }
        let mut all = Vec::new();
        for file in &addon.manifests {
            all.extend(documents(&self.text(file).await?).with_context(|| file.source.clone())?);
        }
        Ok(all)
    }

    fn template_arguments(&self) -> Vec<String> {
        let lock = self.run.desired.lock;
        helm::template_arguments(self.due.addon, &lock.kubernetes, &lock.addons)
    }

    async fn text(&self, file: &Pinned) -> Result<String> {
        filled(
            self.run.desired,
            &file.source,
            &self.run.stored(self.diff.node, file.blob()).await?,
        )
    }

    /// What it printed. Helm is given the add-on's chart.
    async fn client(
        &self,
        program: &str,
        arguments: Vec<String>,
        inputs: Vec<(String, Secret)>,
    ) -> Result<String> {
        // Helm gives the whole timeout to each hook, and to the wait.
        let limit = 3 * self.due.timeout + Duration::from_secs(60);
        let call = Client {
            generation: self.diff.artifacts.generation.id(),
            program: program.to_owned(),
            arguments,
            chart: self
                .due
                .addon
                .chart
                .as_ref()
                .filter(|_| program == "helm")
                .map(|it| it.archive.blob()),
            inputs,
            limit,
        };
        let printed = self
            .run
            .agent(self.diff.node)
            .send(call, &[], limit + MARGIN)
            .await?;
        if !printed.success {
            bail!(
                "{program} failed: {}",
                helm::complaint(printed.errors.expose())
            );
        }
        Ok(printed.output.expose().to_owned())
    }
}

pub fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).collect()
}
