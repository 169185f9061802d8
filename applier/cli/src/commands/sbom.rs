use kbundle_builder::review::sbom;

use crate::{args::bundle::BundleArgs, failure::Result, output::ui::Ui};

/// Print a bundle's bill of materials as CycloneDX JSON
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle sbom edge.kb > edge.cdx.json")]
pub struct Args {
    #[command(flatten)]
    bundle: BundleArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let bundle = self.bundle.open(ui)?;
        let document = sbom(bundle.lock(), bundle.id());
        let text = if ui.json {
            format!("{document}\n")
        } else {
            format!("{document:#}\n")
        };
        ui.write(text.as_bytes())
    }
}
