use std::{collections::BTreeMap, fs::File, path::PathBuf, sync::Arc, time::SystemTime};

use anyhow::Context;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use kbundle_engine::count;
use serde_json::json;
use tempfile::NamedTempFile;

use super::status;
use crate::{
    args::hosts::HostsArgs,
    failure::{Failure, Result},
    output::{
        destination::Destination, overwriting::check_replaceable, progress::Progress, ui::Ui,
    },
};

const DIRECTORY: &str = "kbundle-support";

/// Collect facts, configuration and recent logs from all hosts, with secrets removed
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle support --hosts hosts.toml -o dc1-support.tar.gz")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// The archive to write, readable only by you, or - for standard output
    #[arg(
        short,
        long,
        value_name = "FILE",
        default_value = "kbundle-support.tar.gz"
    )]
    output: PathBuf,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let output = Destination::of_binary(&self.output, ui)?;
        let inventory = self.hosts.inventory(ui)?;
        let text = kbundle_manifests::Source::read(self.hosts.path())
            .map_err(Failure::misuse)?
            .text()
            .to_owned();
        check_replaceable(output.path(), is_support_archive)?;
        let writing = || format!("writing {}", output.path().display());
        let path = std::path::absolute(output.path()).with_context(writing)?;
        let file = NamedTempFile::new_in(path.parent().unwrap_or(&path)).with_context(writing)?;

        let progress = Arc::new(Progress::new(ui));
        let support = self.hosts.run(&inventory, &[], &progress, async |access| {
            kbundle_engine::support(access, text, |found| status::text(found, true)).await
        })?;
        pack(&support.files, file.as_file()).with_context(writing)?;
        file.persist(&path).with_context(writing)?;

        // A host that is down may be the very thing to report, so the archive is no failure without it.
        support
            .missed
            .iter()
            .for_each(|problem| ui.warn(format!("not in the archive: {problem}")));
        let summary = format!(
            "Wrote {}: {} from {}\nSecrets are removed, names and addresses are not: look through it before it leaves the site",
            output.name(),
            count(support.files.len(), "file"),
            count(support.hosts.len(), "host"),
        );
        output.deliver(
            ui,
            "support",
            &json!({"path": self.output, "hosts": support.hosts, "missed": support.missed}),
            summary,
        )
    }
}

fn is_support_archive(file: File) -> bool {
    let mut archive = tar::Archive::new(GzDecoder::new(file));
    let first = archive.entries().ok().and_then(|mut all| all.next()?.ok());
    first.is_some_and(|entry| entry.path().is_ok_and(|path| path.starts_with(DIRECTORY)))
}

fn pack(files: &BTreeMap<String, String>, to: &File) -> std::io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(to, Compression::default()));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    for (name, text) in files {
        // People will read these in a terminal.
        let text = kbundle_bundles::printable(text);
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now.as_secs());
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.sync_all()
}
