use kbundle_builder::{Builder, Pins, Store};
use serde_json::json;

use crate::{
    args::build::{ManifestArgs, NetworkArgs},
    failure::Result,
    output::ui::Ui,
};

/// Pin everything that a manifest needs, keeping existing pins
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle lock
  kbundle lock --update kubernetes
  kbundle lock --mirror docker.io=mirror.example.com
  kbundle lock --mirror https://dl.k8s.io=https://files.example.com/k8s")]
pub struct Args {
    #[command(flatten)]
    manifest: ManifestArgs,
    /// Move all pins, or those named: `kubernetes`, a program or an image
    #[arg(long, value_name = "NAME", num_args = 0..)]
    update: Option<Vec<String>>,
    /// Change nothing, and fail if the lock does not match the manifest
    #[arg(long, conflicts_with = "update")]
    check: bool,
    #[command(flatten)]
    network: NetworkArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let project = self.manifest.read()?;
        let pins = match self.update {
            Some(names) if names.is_empty() => Pins::UpdateAll,
            Some(names) => Pins::Update(names),
            None if self.check => Pins::Frozen,
            None => Pins::Keep,
        };
        let network = &self.network.connect(ui)?;
        let store = &Store::open(&Store::default_root()?)?;
        let lock = project.resolve(
            &Builder {
                store,
                network,
                observer: ui,
            },
            &pins,
            None,
        )?;
        ui.result(
            "locked",
            &json!({
                "path": project.lock_path.display().to_string(),
                "written": project.lock.as_ref() != Some(&lock),
                "kubernetes": lock.kubernetes,
                "changes": project.changes(&lock),
            }),
            project.describe(&lock),
        )
    }
}
