use std::path::PathBuf;

use serde_json::json;

use crate::{
    args::bundle::BundleArgs,
    failure::{Failure, Result},
    output::ui::Ui,
};

/// Verify a bundle, then write an OpenSSH signature to BUNDLE.sig
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle sign edge.kb --key release_key
  kbundle sign edge.kb --key release_key.pub    # with the key in ssh-agent")]
pub struct Args {
    #[command(flatten)]
    bundle: BundleArgs,
    /// A private key, or the public half of one in ssh-agent
    #[arg(long)]
    key: PathBuf,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let bundle = self.bundle.open(ui)?;
        let bar = ui.bar("Verifying", Some(bundle.size()));
        bundle
            .verify(|bytes| bar.inc(bytes))
            .map_err(Failure::refused)?;
        drop(bar);
        let signature = bundle.sign(&self.key)?.display().to_string();
        ui.result(
            "signed",
            &json!({ "id": bundle.id(), "signature": signature }),
            format!("Wrote {signature}"),
        )
    }
}
