use std::sync::Arc;

use kbundle_engine::count;

use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{progress::Progress, report::ConfirmedPlanArgs, ui::Ui},
};

/// Return hosts to how kbundle found them, deleting the cluster's data on them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle reset --hosts hosts.toml --dry-run
  kbundle reset --hosts hosts.toml --confirm dc1")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// Reset only these hosts: names, addresses, groups or roles
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    limit: Vec<String>,
    #[command(flatten)]
    consent: ConfirmedPlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let inventory = self.hosts.inventory(ui)?;
        let progress = Arc::new(Progress::new(ui));
        let (confirmed, control) = (
            self.consent.confirm.as_deref(),
            self.consent.control(&progress),
        );
        let report = self
            .hosts
            .run(&inventory, &self.limit, &progress, async |access| {
                kbundle_engine::reset(access, confirmed, control).await
            })?;
        let success = format!(
            "Reset {} of {}",
            count(report.hosts.len(), "host"),
            report.cluster
        );
        self.consent
            .plan
            .report("reset", &report, &progress, success)
    }
}
