//! The arguments of every command that reads a bundle.

use std::path::{Path, PathBuf};

use kbundle_bundles::Bundle;

use crate::{
    failure::{Failure, Result},
    output::ui::Ui,
};

#[derive(clap::Args)]
pub struct BundleArgs {
    /// The bundle, or the first part of a split one
    pub bundle: PathBuf,
    #[command(flatten)]
    pub trust: Trust,
}

#[derive(clap::Args)]
pub struct Trust {
    /// Refuse a bundle unless a key in this OpenSSH allowed-signers file signed it
    #[arg(long, value_name = "ALLOWED_SIGNERS")]
    pub signers: Option<PathBuf>,
}

impl BundleArgs {
    pub fn open(&self, ui: &Ui) -> Result<Bundle> {
        self.trust.open(&self.bundle, ui)
    }

    /// A bundle's ID, or the start of one, where that was given and no file has such a name.
    pub fn id_digits(&self) -> Option<&str> {
        let text = self.bundle.to_str().filter(|_| !self.bundle.exists())?;
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        (digits.len() >= 12 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .then_some(digits)
    }

    /// Opens the bundle and says who signed it. `signers` stands in for a missing `--signers`.
    pub fn open_with(&self, signers: Option<&Path>, ui: &Ui) -> Result<(Bundle, Option<String>)> {
        open(&self.bundle, self.trust.signers.as_deref().or(signers), ui)
    }
}

impl Trust {
    /// The flag outranks the inventory.
    pub fn add_to(&self, inventory: &mut kbundle_manifests::inventory::Inventory) {
        inventory.signers = self.signers.clone().or(inventory.signers.take());
    }

    pub fn open(&self, path: &Path, ui: &Ui) -> Result<Bundle> {
        Ok(open(path, self.signers.as_deref(), ui)?.0)
    }
}

pub fn open(path: &Path, signers: Option<&Path>, ui: &Ui) -> Result<(Bundle, Option<String>)> {
    let Some(signers) = signers else {
        return Ok((Bundle::open(path).map_err(Failure::unopened)?, None));
    };
    let (bundle, signer) = Bundle::open_signed(path, signers).map_err(Failure::unopened)?;
    ui.note(format!("{} is signed by {signer}", bundle.path().display()));
    Ok((bundle, Some(signer)))
}

/// Refuses a delta, for commands that need every blob.
pub fn require_full(bundle: &Bundle) -> Result {
    match bundle.base() {
        None => Ok(()),
        Some(base) => Err(Failure::refused(anyhow::anyhow!(
            "{} is a delta; first restore the full bundle with `kbundle merge` and the base {base}",
            bundle.path().display(),
        ))),
    }
}
