//! Asking kubeadm which images it needs. Their tags change between patches, and only it knows.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Binary, Platform};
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
        let native = (Platform::from_machine(env::consts::ARCH)
            .filter(|_| env::consts::OS == "linux"))
        .context("kubeadm can't run here; make the lock on Linux, on amd64 or arm64")?;
        let kubeadm = match pinned.iter().find(|binary| binary.platform == native) {
            Some(&binary) => binary.clone(),
            None => self.pin_binary(&self.wanted(Program::Kubeadm, kubernetes, native))?,
        };
        self.builder.fill_binary(&self.manifest.source, &kubeadm)?;
        let file = kubeadm
            .files
            .first()
            .context("the lock lists no file for it")?;

        let store = self.builder.store;
        let program = store.temporary()?.into_temp_path();
        fs::copy(store.path(file.digest), &program)?;
        fs::set_permissions(&program, Permissions::from_mode(0o700))?;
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
