use kbundle_engine::Goal;

use super::apply::Rollout;
use crate::{failure::Result, ui::Ui};

/// Deliver a bundle to the hosts and verify it there, installing nothing
#[derive(clap::Args)]
#[command(after_help = "Example:
  kbundle stage edge.kb --hosts hosts.toml")]
pub struct Args {
    #[command(flatten)]
    rollout: Rollout,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        self.rollout.run(Goal::Stage, false, true, ui)
    }
}
