use std::path::PathBuf;

use kbundle_builder::{BuildOptions, Builder, Pins, Store};
use kbundle_bundles::{Bundle, Level};

use crate::{
    args::{
        build::{ManifestArgs, NetworkArgs, SplitArgs, protect, protect_files, report_built},
        bundle::Trust,
    },
    failure::{Failure, Result},
    output::{destination::Destination, ui::Ui},
};

/// Pack a manifest's artifacts into a bundle, locking them first if need be
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle build
  kbundle build -f edge/kbundle.toml -o edge.kb --locked --split 4GB
  kbundle build --locked --offline --from last-year.kb -o rebuilt.kb")]
pub struct Args {
    #[command(flatten)]
    manifest: ManifestArgs,
    /// Where to write the bundle, or - for standard output [default: NAME-VERSION.kb]
    #[arg(short, long, value_name = "OUT.kb")]
    output: Option<PathBuf>,
    /// Fail if the lock is missing or does not match the manifest
    #[arg(long)]
    locked: bool,
    /// How hard to compress: fast, default or max
    #[arg(long, default_value_t)]
    level: Level,
    /// Write a delta that leaves out what this bundle has
    #[arg(long, value_name = "OLD.kb")]
    since: Option<PathBuf>,
    /// Fill the store from this bundle first; repeatable
    #[arg(long, value_name = "OLD.kb")]
    from: Vec<PathBuf>,
    #[command(flatten)]
    split: SplitArgs,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    network: NetworkArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let named = self
            .output
            .map(|it| self.split.destination(&it, ui))
            .transpose()?;
        let project = self.manifest.read()?;
        let network = &self.network.connect(ui)?;
        let open = |path: &PathBuf| self.trust.open(path, ui);
        let since = self.since.as_ref().map(open).transpose()?;
        let from = self.from.iter().map(open).collect::<Result<Vec<_>>>()?;

        let destination = named.unwrap_or_else(|| {
            let base = since
                .as_ref()
                .map(|base| format!("-since-{}", base.lock().version));
            let (name, version) = (&project.manifest.name, &project.manifest.version);
            Destination::File(format!("{name}-{version}{}.kb", base.unwrap_or_default()).into())
        });
        let output = destination.path();
        since
            .iter()
            .chain(&from)
            .try_for_each(|input| protect(input, output))?;
        protect_files(
            [project.manifest.source.path(), &project.lock_path].into_iter(),
            output,
        )?;
        let options = BuildOptions {
            output,
            level: self.level,
            split: self.split.split,
            since: since.as_ref(),
        };
        options.check_output()?;

        let store = &Store::open(&Store::default_root()?)?;
        let builder = Builder {
            store,
            network,
            observer: ui,
        };
        // A delta's patches need its base.
        let (deltas, whole): (Vec<_>, Vec<_>) = from.iter().partition(|it| it.base().is_some());
        whole
            .into_iter()
            .chain(deltas)
            .try_for_each(|bundle| builder.import(bundle))
            .map_err(Failure::of_bundle)?;
        let pins = if self.locked {
            Pins::Frozen
        } else {
            Pins::Keep
        };
        let lock = project.resolve(&builder, &pins, from.last().map(Bundle::lock))?;
        if project.lock.as_ref() != Some(&lock) {
            ui.note(project.describe(&lock));
        }
        if let Some(twin) = from
            .iter()
            .find(|it| *it.lock() == lock && it.level() != self.level)
        {
            let (path, level) = (twin.path().display(), twin.level());
            ui.warn(format!(
                "{path} was built with --level {level}; the same bytes need the same level"
            ));
        }
        let built = builder.build(&project.manifest.source, &lock, &options)?;
        report_built(ui, &lock, destination, &built)
    }
}
