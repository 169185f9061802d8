use serde_json::json;

use crate::{
    args::bundle::BundleArgs,
    failure::{Failure, Result},
    output::ui::Ui,
};

/// Check every byte of a bundle
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle verify edge.kb --signers allowed_signers")]
pub struct Args {
    #[command(flatten)]
    bundle: BundleArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let (bundle, signer) = self.bundle.open_with(None, ui)?;
        if signer.is_none() && bundle.signature_path().exists() {
            ui.note("Not checking the signature: that needs --signers");
        }
        let bar = ui.bar("Verifying", Some(bundle.size()));
        bundle
            .verify(|bytes| bar.inc(bytes))
            .map_err(Failure::refused)?;
        drop(bar);

        if let Some(base) = bundle.base() {
            ui.note(format!("This is a delta; the rest is in the bundle {base}"));
        }
        if !bundle.patched().is_empty() {
            ui.note("Its patches are intact; what they give is checked by `apply` or `merge`");
        }
        let (lock, id) = (bundle.lock(), bundle.id());
        ui.result(
            "verified",
            &json!({ "name": lock.name, "version": lock.version, "id": id, "base": bundle.base(), "signer": signer }),
            format!(
                "{} is intact: {} {}\nID {id}",
                bundle.path().display(),
                lock.name,
                lock.version
            ),
        )
    }
}
