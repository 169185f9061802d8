use std::sync::Arc;

use crate::{
    args::hosts::{HostsArgs, Waivers},
    failure::Result,
    output::{progress::Progress, report::PlanArgs, ui::Ui},
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Key {
    /// The key that Secrets are encrypted with in etcd. Where there is none, this turns encryption on
    SecretsKey,
}

/// Replace one of the cluster's keys
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle rotate secrets-key --hosts hosts.toml")]
pub struct Args {
    key: Key,
    #[command(flatten)]
    hosts: HostsArgs,
    #[command(flatten)]
    waivers: Waivers,
    #[command(flatten)]
    plan: PlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let mut inventory = self.hosts.inventory(ui)?;
        self.waivers.add_to(&mut inventory);
        let progress = Arc::new(Progress::new(ui));
        let control = self.plan.control(&progress);
        let limit = ["control-plane".to_owned()];
        let report = self
            .hosts
            .run(&inventory, &limit, &progress, async |access| {
                match self.key {
                    Key::SecretsKey => kbundle_engine::rotate_secrets_key(access, control).await,
                }
            })?;
        let success = format!(
            "Every Secret of {} is encrypted with a new key",
            report.cluster
        );
        self.plan.report("rotated", &report, &progress, success)
    }
}
