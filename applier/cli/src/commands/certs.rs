use std::sync::Arc;

use kbundle_engine::{Certificate, count};

use super::status;
use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{progress::Progress, report::PlanArgs, table, ui::Ui},
};

/// List when the nodes' certificates expire, or renew them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle certs --hosts hosts.toml
  kbundle certs --hosts hosts.toml --renew")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// Only these hosts: names, addresses, groups or roles
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    limit: Vec<String>,
    /// Renew them, one node at a time, also when they have expired
    #[arg(long)]
    renew: bool,
    #[command(flatten, next_help_heading = "With --renew")]
    plan: PlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let Self {
            hosts,
            limit,
            renew,
            plan,
        } = self;
        plan.needs("--renew", renew)?;

        let inventory = hosts.inventory(ui)?;
        let progress = Arc::new(Progress::new(ui));
        if renew {
            let control = plan.control(&progress);
            let report = hosts.run(&inventory, &limit, &progress, async |access| {
                kbundle_engine::renew_certificates(access, control).await
            })?;
            let success = format!(
                "Renewed the certificates of {}. Kubeconfigs fetched before keep their dates: run `kbundle kubeconfig` again",
                count(report.hosts.len(), "host")
            );
            return plan.report("renewed", &report, &progress, success);
        }
        let found = hosts.run(&inventory, &limit, &progress, kbundle_engine::certificates)?;
        let row = |it: &Certificate| {
            [
                it.host.clone(),
                it.name.clone(),
                it.expires.clone().unwrap_or("-".to_owned()),
                table::time_left(it.seconds_left),
            ]
        };
        let text = table::draw(
            ["HOST", "CERTIFICATE", "EXPIRES", "LEFT"],
            found.certificates.iter().map(row),
        );
        ui.result(
            "certificates",
            &found,
            text + &status::problems(&found.problems),
        )?;
        status::verdict(&found.problems)
    }
}
