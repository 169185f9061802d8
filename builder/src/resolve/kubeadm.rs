//! Asking kubeadm which images it needs. Their tags change between patches, and only it knows.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Binary;
use kbundle_manifests::manifest::Program;
use semver::Version;

use super::Resolver;

impl Resolver<'_> {
    pub(super) fn kubeadm_images(
        &self,
        kubernetes: &Version,
        binaries: &[Binary],
    ) -> Result<Vec<String>> {
        let kubeadms: Vec<_> = binaries
            .iter()
            .filter(|it| it.name == Program::Kubeadm.name())
            .collect();
        if let Some(old) = self.old
            && !old.kubeadm_images.is_empty()
            && self
                .old_binaries(Program::Kubeadm)
                .any(|pinned| kubeadms.contains(&pinned))
        {
            return Ok(old.kubeadm_images.clone());
        }
        self.may_pin(["kubeadm's list of images".to_owned()])?;
        self.ask_kubeadm(kubernetes, &kubeadms)
            .with_context(|| format!("asking kubeadm {kubernetes} for its images"))
    }

    fn ask_kubeadm(&self, kubernetes: &Version, pinned: &[&Binary]) -> Result<Vec<String>> {
        let program = self.runnable(Program::Kubeadm, kubernetes, pinned)?;
        let output = Command::new(&program)
            .args([
                "config",
                "images",
                "list",
                "--kubernetes-version",
                &format!("v{kubernetes}"),
            ])
            .env_clear()
            .output()
            .context("can't run it; if the store is mounted noexec, move it with XDG_CACHE_HOME")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}: {}",
            output.status,
            complaint.trim()
        );
        let mut images = Vec::from_iter(
            String::from_utf8_lossy(&output.stdout)
                .split_whitespace()
                .map(String::from),
        );
        images.sort();
        Ok(images)
    }
}
