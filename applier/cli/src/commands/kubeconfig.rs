use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use kbundle_bundles::printable;
use serde_json::json;

use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{
        destination::{is_stdout, send},
        overwriting::check_replaceable,
        progress::Progress,
        ui::{Ui, json_line},
    },
};

/// Print an administrator's kubeconfig for the cluster
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle kubeconfig --hosts hosts.toml -o dc1.kubeconfig")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// Write it to this file, readable only by you, or with - to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let inventory = self.hosts.inventory(ui)?;
        let progress = Arc::new(Progress::new(ui));
        let config = self.hosts.run(
            &inventory,
            &["control-plane".to_owned()],
            &progress,
            kbundle_engine::kubeconfig,
        )?;
        let text = config.expose();
        let Some(path) = self.output.as_ref().filter(|path| !is_stdout(path)) else {
            // It stays out of the log.
            return send(io::Cursor::new(match ui.json {
                true => json_line("kubeconfig", &json!({ "kubeconfig": text }))?,
                false => printable(text.trim_end()) + "\n",
            }));
        };
        check_replaceable(path, |file| {
            io::read_to_string(file).is_ok_and(|old| kbundle_engine::supersedes(text, &old))
        })?;
        write_private(path, text).with_context(|| format!("writing {}", path.display()))?;
        ui.result(
            "kubeconfig",
            &json!({ "path": path }),
            format!("Wrote {}", path.display()),
        )
    }
}

fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let path = std::path::absolute(path)?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
