use std::{path::PathBuf, sync::Arc};

use anyhow::anyhow;
use indicatif::DecimalBytes;

use crate::{
    args::hosts::HostsArgs,
    failure::{Failure, Result},
    output::{
        destination::Destination, overwriting::check_replaceable, progress::Progress, ui::Ui,
    },
};

/// Save etcd's data and the cluster's keys in one file
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle backup --hosts hosts.toml -o dc1.backup
  kbundle backup --hosts hosts.toml -o backups/")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// The new file to write, readable only by you; a directory, for a dated one; or - for standard output. It holds every Secret and the cluster's CA
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let output = Destination::of_binary(&self.output, ui)?;
        if let Destination::Stdout(_) = output {
            crate::output::destination::keep_stdout_private()?;
        }
        let inventory = self.hosts.inventory(ui)?;
        // An earlier backup may be the only way back from what has happened since.
        let is_dated = output.path().is_dir();
        if !is_dated {
            check_replaceable(output.path(), |_| false)?;
        }
        if !is_dated && self.output.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Failure::misuse(anyhow!(
                "there is no directory {}: make it first",
                self.output.display()
            )));
        }
        let progress = Arc::new(Progress::new(ui));
        let limit = ["control-plane".to_owned()];
        let summary = self
            .hosts
            .run(&inventory, &limit, &progress, async |access| {
                kbundle_engine::backup(access, output.path()).await
            })?;
        let text = format!(
            "Wrote {}: the keys of {} and {} of etcd's data, from {}{}\nKeep the bundle {} with it",
            if is_dated {
                summary.path.display().to_string()
            } else {
                output.name()
            },
            summary.cluster,
            DecimalBytes(summary.snapshot.size),
            summary.host,
            if summary.encrypted { ", encrypted" } else { "" },
            summary.bundle.short(),
        );
        output.deliver(ui, "backup", &summary, text)
    }
}
