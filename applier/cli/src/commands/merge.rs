use std::path::PathBuf;

use anyhow::{Context, ensure};
use kbundle_builder::{BuildOptions, merge};
use kbundle_bundles::Bundle;

use crate::{
    args::{
        build::{SplitArgs, protect, report_built},
        bundle::{Trust, require_full},
    },
    failure::{Failure, Result},
    output::ui::Ui,
};

/// Restore a full bundle from deltas and their base
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle merge edge-1.kb edge-2-since-1.kb -o edge-2.kb")]
pub struct Args {
    /// The bundle that `build --since` was given
    base: PathBuf,
    /// The deltas that followed it, oldest first
    #[arg(required = true, value_name = "DELTA")]
    deltas: Vec<PathBuf>,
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
        let mut chain = vec![self.trust.open(&self.base, ui)?];
        for path in &self.deltas {
            let delta = self.trust.open(path, ui)?;
            check_link(&chain, &delta).map_err(Failure::refused)?;
            chain.push(delta);
        }
        require_full(&chain[0])?;
        let (output, delta) = (destination.path(), &chain[chain.len() - 1]);
        chain.iter().try_for_each(|input| protect(input, output))?;

        let options = BuildOptions {
            output,
            level: delta.level(),
            split: self.split.split,
            since: None,
        };
        let built = merge(delta.lock(), &chain, &options, ui).map_err(Failure::of_bundle)?;
        report_built(ui, delta.lock(), destination, &built)
    }
}

fn check_link(earlier: &[Bundle], delta: &Bundle) -> anyhow::Result<()> {
    let path = delta.path().display();
    let base = delta
        .base()
        .with_context(|| format!("{path} is not a delta; name the base first, then the deltas"))?;
    let given = earlier
        .iter()
        .map(|it| format!("{} is {}", it.path().display(), it.id()));
    ensure!(
        earlier.iter().any(|it| it.id() == base),
        "{path} needs the base {base}, but {}",
        Vec::from_iter(given).join(", and ")
    );
    Ok(())
}
