use std::sync::Arc;

use crate::{
    args::hosts::{HostsArgs, Waivers},
    failure::Result,
    output::{progress::Progress, report::PlanArgs, ui::Ui},
};

/// Move nodes to the addresses that the inventory now gives them, with all data kept
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle readdress --hosts hosts.toml --dry-run")]
pub struct Args {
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
        let report = self.hosts.run(&inventory, &[], &progress, async |access| {
            kbundle_engine::readdress(access, control).await
        })?;
        let success = match report.steps.is_empty() {
            true => "Nothing to do: no node's address has changed".to_owned(),
            false => format!(
                "The nodes of {} work at their new addresses",
                report.cluster
            ),
        };
        self.plan.report("readdressed", &report, &progress, success)
    }
}
