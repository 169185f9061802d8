use std::{path::PathBuf, sync::Arc};

use indicatif::DecimalBytes;

use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{
        destination::Destination, overwriting::check_replaceable, progress::Progress, ui::Ui,
    },
};

/// Save etcd's data and the cluster's keys in one file
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle backup --hosts hosts.toml -o dc1.backup")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// The new file to write, readable only by you, or - for standard output. It holds every Secret and the cluster's CA
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let output = Destination::of_binary(&self.output, ui)?;
        let inventory = self.hosts.inventory(ui)?;
        // An earlier backup may be the only way back from what has happened since.
        check_replaceable(output.path(), |_| false)?;
        let progress = Arc::new(Progress::new(ui));
        let limit = ["control-plane".to_owned()];
        let summary = self
            .hosts
            .run(&inventory, &limit, &progress, async |access| {
                kbundle_engine::backup(access, output.path()).await
            })?;
        let text = format!(
            "Wrote {}: the keys of {} and {} of etcd's data, from {}\nKeep the bundle {} with it",
            output.name(),
            summary.cluster,
            DecimalBytes(summary.snapshot.size),
            summary.host,
            summary.bundle.short(),
        );
        output.deliver(ui, "backup", &summary, text)
    }
}
