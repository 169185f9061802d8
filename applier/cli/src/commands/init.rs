use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use anyhow::{Context, anyhow};
use kbundle_bundles::Platform;
use kbundle_manifests::{
    Source,
    manifest::KubernetesVersion,
    starter::{Reason, Starter},
};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    output::{ui::Ui, wrap::fitted},
};

/// Write a kbundle.toml and a hosts.toml to start from
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle init
  kbundle init --local
  kbundle init site --from inventory/site/hosts.yaml")]
pub struct Args {
    /// Where to write them, if not here. No file is ever replaced
    directory: Option<PathBuf>,
    /// For a cluster on this machine alone
    #[arg(long)]
    local: bool,
    /// Convert sealos's Clusterfile, KubeKey's configuration or Kubespray's inventory
    #[arg(long, value_name = "FILE", conflicts_with = "local")]
    from: Option<PathBuf>,
    /// The release of Kubernetes, such as 1.34 or 1.34.3
    #[arg(long, value_name = "VERSION", value_parser = version)]
    kubernetes: Option<String>,
}

fn version(text: &str) -> std::result::Result<String, String> {
    text.parse::<KubernetesVersion>()
        .map(|_| text.trim_start_matches('v').to_owned())
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let mut starter = self.starter()?;
        if let Some(version) = self.kubernetes {
            starter.kubernetes = version;
            starter.left.remove(&Reason::Version);
        }
        let directory = self.directory.unwrap_or_default();
        let main = [
            ("kbundle.toml", starter.manifest()),
            ("hosts.toml", starter.inventory.clone()),
        ];
        let files = main.iter().chain(&starter.files);
        let files = Vec::from_iter(files.map(|(name, text)| (directory.join(name), text)));
        if let Some((path, _)) = files
            .iter()
            .find(|(path, _)| path.symlink_metadata().is_ok())
        {
            return Err(Failure::refused(anyhow!(
                "{} exists; move it away, or name another directory, as in `kbundle init site-2`",
                path.display()
            )));
        }
        fs::create_dir_all(&directory)
            .with_context(|| format!("creating {}", directory.display()))?;
        for (path, text) in &files {
            let written =
                File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
            written.with_context(|| format!("writing {}", path.display()))?;
        }
        let [manifest, inventory] = main
            .each_ref()
            .map(|(name, _)| directory.join(name).display().to_string());
        let mut text = format!(
            "Wrote {manifest} (Kubernetes {}) and {inventory}\n",
            starter.kubernetes
        );
        for (name, _) in &starter.files {
            text += &format!("Wrote {}, which it names\n", directory.join(name).display());
        }
        for (reason, settings) in &starter.left {
            let between = if *reason == Reason::Off { ", " } else { "\n  " };
            let settings = Vec::from_iter(settings.iter().map(String::as_str)).join(between);
            text += &format!("\nNot carried over: {reason}\n  {settings}\n");
        }
        text += match self.local {
            true => {
                "\nNext, in their directory:\n  kbundle build -o cluster.kb\n  kbundle apply cluster.kb"
            }
            false => {
                "\nEdit them, and then in their directory:\n  kbundle build -o cluster.kb\n  kbundle apply cluster.kb --dry-run"
            }
        };
        let value = json!({ "manifest": manifest, "inventory": inventory, "kubernetes": starter.kubernetes, "left": starter.left });
        ui.result(
            "initialised",
            &value,
            fitted(&console::Term::stdout(), &text),
        )
    }

    fn starter(&self) -> Result<Starter> {
        if let Some(path) = &self.from {
            return Source::read(path)
                .and_then(|source| Starter::converted(&source))
                .map_err(Failure::misuse);
        } else if !self.local {
            return Ok(Starter::for_a_site());
        }
        let platform =
            Platform::from_machine(std::env::consts::ARCH).filter(|_| cfg!(target_os = "linux"));
        let unfit = || {
            Failure::refused(anyhow!(
                "a node must be Linux on amd64 or arm64; leave out --local, and list other hosts"
            ))
        };
        Ok(Starter::for_this_machine(platform.ok_or_else(unfit)?))
    }
}
