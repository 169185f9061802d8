use std::sync::Arc;

use kbundle_engine::Removal;

use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{progress::Progress, report::PlanArgs, ui::Ui},
};

/// Take nodes out of the cluster, dead or alive, and clean their hosts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle remove w7 --hosts hosts.toml
  kbundle remove cp1 --exclude cp1    # without touching the host")]
pub struct Args {
    /// The nodes' names or addresses
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    hosts: HostsArgs,
    /// End the nodes' pods without evicting them, whatever their disruption budgets say
    #[arg(long)]
    no_drain: bool,
    /// Go on although volumes have their data on these nodes. The data is not deleted
    #[arg(long)]
    abandon_volumes: bool,
    #[command(flatten)]
    plan: PlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let inventory = self.hosts.inventory(ui)?;
        let progress = Arc::new(Progress::new(ui));
        let removal = Removal {
            names: self.names,
            drain: !self.no_drain,
            abandon_volumes: self.abandon_volumes,
            control: self.plan.control(&progress),
        };
        let report = self.hosts.run(&inventory, &[], &progress, async |access| {
            kbundle_engine::remove(access, &removal).await
        })?;
        let (names, cluster) = (removal.names.join(", "), &report.cluster);
        let success = match report.steps.is_empty() {
            true => format!("Nothing to do: {cluster} has nothing left of {names}"),
            false => format!("Removed {names} from {cluster}"),
        };
        self.plan.report("removed", &report, &progress, success)
    }
}
