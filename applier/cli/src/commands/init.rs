use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use anyhow::{Context, anyhow};
use kbundle_bundles::Platform;
use kbundle_manifests::{Source, manifest::KubernetesVersion, starter::Starter};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    output::ui::Ui,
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
        }
        let directory = self.directory.unwrap_or_default();
        let files = [
            (directory.join("kbundle.toml"), starter.manifest()),
            (directory.join("hosts.toml"), starter.inventory.clone()),
        ];
        if let Some((path, _)) = files
            .iter()
            .find(|(path, _)| path.symlink_metadata().is_ok())
        {
            return Err(Failure::refused(anyhow!(
                "{} exists; move it away, or name another directory: kbundle init DIRECTORY",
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
        let [manifest, inventory] = files.map(|(path, _)| path.display().to_string());
        let mut text = format!(
            "Wrote {manifest} (Kubernetes {}) and {inventory}\n",
            starter.kubernetes
        );
        for (reason, settings) in &starter.left {
            text += &format!("\nNot carried over: {reason}\n");
            text.extend(settings.iter().map(|setting| format!("  {setting}\n")));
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
        ui.result("initialised", &value, text)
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
