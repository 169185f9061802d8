use anyhow::anyhow;
use kbundle_builder::{Endpoint, Network, push};
use serde_json::json;

use crate::{
    args::{
        build::Authorities,
        bundle::{BundleArgs, require_full},
    },
    failure::{Failure, Result},
    output::ui::Ui,
};

/// Copy a bundle's images and charts into a registry, skipping what is there
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle push edge.kb registry.site.example --ca-file site-ca.pem
  kbundle push edge.kb http://10.0.0.5:5000/edge

Credentials come from Docker's config.json and its credential helpers.")]
pub struct Args {
    #[command(flatten)]
    bundle: BundleArgs,
    /// [http://]HOST[:PORT][/PREFIX]; each image keeps its path, without its registry
    registry: String,
    #[command(flatten)]
    authorities: Authorities,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        // Parsed here, because clap would repeat an address that holds a password.
        let registry: Endpoint = self
            .registry
            .parse()
            .map_err(|it: String| Failure::misuse(anyhow!(it)))?;
        let network =
            Network::new(Vec::new(), &self.authorities.ca_file, ui).map_err(Failure::misuse)?;
        let bundle = self.bundle.open(ui)?;
        require_full(&bundle)?;
        bundle
            .packs()
            .iter()
            .try_for_each(|pack| bundle.check_pack(pack))
            .map_err(Failure::refused)?;
        let images = push(&bundle, &registry, &network, ui)?;

        if images.iter().any(|image| image.upstream_digests.is_empty()) {
            ui.note("Images with plain layers have new digests; `original-layers = true` in the manifest keeps upstream's");
        }
        let charts = kbundle_builder::push_charts(&bundle, &registry, &network)?;
        let lines = images
            .iter()
            .map(|it| line(it.changed, &it.reference, it.digest));
        let text: String = lines
            .chain(
                charts
                    .iter()
                    .map(|it| line(it.changed, &it.reference, it.digest)),
            )
            .collect();
        ui.result(
            "pushed",
            &json!({ "images": images, "charts": charts }),
            text,
        )
    }
}

fn line(changed: bool, reference: &str, digest: kbundle_bundles::Digest) -> String {
    let state = if changed { "pushed " } else { "present" };
    format!("{state} {reference} {digest}\n")
}
