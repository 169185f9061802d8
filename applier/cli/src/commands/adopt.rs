use kbundle_engine::Goal;

use super::apply::Rollout;
use crate::{
    failure::Result,
    output::{report::PlanArgs, ui::Ui},
};

/// Take over a cluster that kubeadm or sealos built, with a bundle of the version that it runs
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle adopt edge.kb --hosts hosts.toml --dry-run
  kbundle adopt edge.kb --hosts hosts.toml --limit cp1")]
pub struct Args {
    #[command(flatten)]
    rollout: Rollout,
    #[command(flatten)]
    plan: PlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        self.rollout.run(Goal::Adopt, &self.plan, ui)
    }
}
