use kbundle_engine::Goal;

use super::apply::Rollout;
use crate::{
    failure::Result,
    output::{report::PlanArgs, ui::Ui},
};

/// Deliver a bundle to the hosts and verify it there, installing nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle stage edge.kb --hosts hosts.toml
  kbundle stage edge.kb --hosts hosts.toml --relay")]
pub struct Args {
    #[command(flatten)]
    rollout: Rollout,
    /// Print the plan and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let plan = PlanArgs {
            dry_run: self.dry_run,
            deliveries: true,
            ..PlanArgs::default()
        };
        self.rollout.run(Goal::Stage, &plan, ui)
    }
}
