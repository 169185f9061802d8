//! An add-on that is a Helm release.

use anyhow::Result;
use kbundle_addons::Document;
use kbundle_protocol::Secret;

use super::{Installer, words};
use crate::observe::addons::notes::Release;

impl Installer<'_> {
    pub async fn helm(&self, arguments: Vec<String>, values: Vec<Secret>) -> Result<String> {
        self.client(
            "helm",
            arguments,
            values
                .into_iter()
                .map(|text| ("--values".to_owned(), text))
                .collect(),
        )
        .await
    }

    /// The bundle's, then the site's.
    pub async fn values(&self) -> Result<Vec<Secret>> {
        let mut values = Vec::new();
        for file in &self.due.addon.values {
            values.push(self.text(file).await?.into());
        }
        Ok([values, self.due.values.texts.clone()].concat())
    }

    /// Installs or upgrades the Helm release.
    /// With `spares_definitions`, some CRDs were left out of `rendered`, and Helm must not install those either.
    pub async fn upgrade_release(
        &self,
        rendered: &[Document],
        spares_definitions: bool,
    ) -> Result<()> {
        let (addon, former, api) = (self.due.addon, &self.due.former, self.run.api);
        let release = Release::latest(api, &addon.name, addon.namespace()).await?;
        // Helm takes a revision that it never finished for another's work in progress. This one was kbundle's.
        if let Some(release) = &release
            && release.is_pending()
            && former.release.is_some()
            && former.fingerprint.is_none()
        {
            api.delete(&release.path).await?;
        }
        if release.is_some() || spares_definitions {
            self.upgrade_definitions(rendered).await?;
        }
        let timeout = format!("--timeout={}s", self.due.timeout.as_secs().max(1));
        let flags = [
            "--install",
            "--create-namespace",
            "--reset-values",
            "--wait",
            "--wait-for-jobs",
            &timeout,
        ];
        // Helm 4 would fail over a field that an autoscaler or a person has changed. Helm 3 overwrites it.
        let is_server_side = self
            .run
            .desired
            .lock
            .binaries
            .iter()
            .any(|it| it.name == "helm" && it.version.major >= 4);
        let force: &[_] = if is_server_side {
            &["--server-side=true", "--force-conflicts"]
        } else {
            &[]
        };
        let skip = spares_definitions.then_some("--skip-crds");
        let arguments = [
            &["upgrade", "--namespace", addon.namespace()],
            &flags[..],
            force,
            skip.as_slice(),
            &[&addon.name],
        ]
        .concat();
        let installed = self.helm(words(&arguments), self.values().await?);
        crate::wait::because(
            "Helm is waiting for its workloads and jobs to be ready",
            installed,
        )
        .await
        .map(drop)
    }

    /// Helm installs a chart's `crds` directory and never upgrades it.
    async fn upgrade_definitions(&self, rendered: &[Document]) -> Result<()> {
        let in_use: Vec<_> = rendered
            .iter()
            .flat_map(Document::names)
            .filter(|it| it.is_definition())
            .collect();
        if in_use.is_empty() {
            return Ok(());
        }
        // Helm 3 prints them with nothing in between, so they are taken from the rendering and only looked for here.
        let shown = self.helm(words(&["show", "crds"]), Vec::new()).await?;
        let is_shown = |document: &&Document| {
            let body: Vec<_> = document
                .text
                .lines()
                .skip_while(|line| line.is_empty() || line.starts_with('#'))
                .collect();
            document.names().all(|name| name.is_definition())
                && shown
                    .replace("\r\n", "\n")
                    .contains(body.join("\n").trim_end())
        };
        self.apply_first(&rendered.iter().filter(is_shown).collect::<Vec<_>>())
            .await
    }
}
