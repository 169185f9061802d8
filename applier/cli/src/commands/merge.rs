use std::path::PathBuf;

use anyhow::anyhow;
use kbundle_builder::{BuildOptions, merge};

use crate::{
    args::{
        build::{SplitArgs, protect, report_built},
        bundle::{Trust, require_full},
    },
    failure::{Failure, Result},
    output::ui::Ui,
};

/// Restore a full bundle from a delta and its base
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle merge edge-1.kb edge-2-since-1.kb -o edge-2.kb")]
pub struct Args {
    /// The bundle that `build --since` was given
    base: PathBuf,
    /// The bundle that it wrote
    delta: PathBuf,
    /// Where to write the full bundle, or - for standard output
    #[arg(short, long, value_name = "OUT.kb")]
    output: PathBuf,
    #[command(flatten)]
    split: SplitArgs,
    #[command(flatten)]
    trust: Trust,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let destination = self.split.destination(&self.output, ui)?;
        let (base, delta) = (
            self.trust.open(&self.base, ui)?,
            self.trust.open(&self.delta, ui)?,
        );
        let (base_path, delta_path) = (self.base.display(), self.delta.display());
        match delta.base() {
            Some(id) if id == base.id() => Ok(()),
            Some(id) => Err(anyhow!(
                "{delta_path} needs the base {id}, but {base_path} is {}",
                base.id()
            )),
            None => Err(anyhow!(
                "{delta_path} is not a delta; name the base first, then the delta"
            )),
        }
        .map_err(Failure::refused)?;
        require_full(&base)?;
        let output = destination.path();
        [&base, &delta]
            .into_iter()
            .try_for_each(|input| protect(input, output))?;

        let options = BuildOptions {
            output,
            level: delta.level(),
            split: self.split.split,
            since: None,
        };
        let built = merge(&base, &delta, &options, ui).map_err(Failure::of_bundle)?;
        report_built(ui, delta.lock(), destination, &built)
    }
}
