//! One file for each subcommand.

mod apply;
mod build;
mod diff;
mod inspect;
mod kubeconfig;
mod lock;
mod merge;
mod prune;
mod push;
mod sbom;
mod sign;
mod stage;
mod verify;

use crate::{failure::Result, ui::Ui};

#[derive(clap::Subcommand)]
pub enum Command {
    Lock(lock::Args),
    Build(build::Args),
    Apply(apply::Args),
    Stage(stage::Args),
    Kubeconfig(kubeconfig::Args),
    Inspect(inspect::Args),
    Verify(verify::Args),
    Sign(sign::Args),
    Sbom(sbom::Args),
    Diff(diff::Args),
    Merge(merge::Args),
    Push(push::Args),
    Prune(prune::Args),
}

impl Command {
    pub fn run(self, ui: &Ui) -> Result {
        match self {
            Self::Lock(args) => args.run(ui),
            Self::Build(args) => args.run(ui),
            Self::Apply(args) => args.run(ui),
            Self::Stage(args) => args.run(ui),
            Self::Kubeconfig(args) => args.run(ui),
            Self::Inspect(args) => args.run(ui),
            Self::Verify(args) => args.run(ui),
            Self::Sign(args) => args.run(ui),
            Self::Sbom(args) => args.run(ui),
            Self::Diff(args) => args.run(ui),
            Self::Merge(args) => args.run(ui),
            Self::Push(args) => args.run(ui),
            Self::Prune(args) => args.run(ui),
        }
    }
}
