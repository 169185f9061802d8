//! One file for each subcommand.

mod adopt;
mod apply;
mod backup;
mod build;
mod certs;
mod diff;
mod generate;
mod init;
mod inspect;
mod kubeconfig;
mod load;
mod lock;
mod merge;
mod prune;
mod push;
mod readdress;
mod reboot;
mod remove;
mod reset;
mod restore;
mod rotate;
mod sbom;
mod sign;
mod stage;
mod status;
mod support;
mod test;
mod verify;

use crate::{failure::Result, output::ui::Ui};

#[derive(clap::Subcommand)]
pub enum Command {
    Init(init::Args),
    Lock(lock::Args),
    Build(build::Args),
    Test(test::Args),
    Apply(apply::Args),
    Stage(stage::Args),
    Load(load::Args),
    Adopt(adopt::Args),
    Status(status::Args),
    Certs(certs::Args),
    Reboot(reboot::Args),
    Rotate(rotate::Args),
    Readdress(readdress::Args),
    Support(support::Args),
    Kubeconfig(kubeconfig::Args),
    Remove(remove::Args),
    Reset(reset::Args),
    Backup(backup::Args),
    Restore(restore::Args),
    Inspect(inspect::Args),
    Verify(verify::Args),
    Sign(sign::Args),
    Sbom(sbom::Args),
    Diff(diff::Args),
    Merge(merge::Args),
    Push(push::Args),
    Prune(prune::Args),
    Generate(generate::Args),
}

impl Command {
    /// `cli` makes the whole command line, for `generate` to describe.
    pub fn run(self, ui: &Ui, cli: fn() -> clap::Command) -> Result {
        match self {
            Self::Init(args) => args.run(ui),
            Self::Lock(args) => args.run(ui),
            Self::Build(args) => args.run(ui),
            Self::Test(args) => args.run(ui),
            Self::Apply(args) => args.run(ui),
            Self::Stage(args) => args.run(ui),
            Self::Load(args) => args.run(ui),
            Self::Adopt(args) => args.run(ui),
            Self::Status(args) => args.run(ui),
            Self::Certs(args) => args.run(ui),
            Self::Reboot(args) => args.run(ui),
            Self::Rotate(args) => args.run(ui),
            Self::Readdress(args) => args.run(ui),
            Self::Support(args) => args.run(ui),
            Self::Kubeconfig(args) => args.run(ui),
            Self::Remove(args) => args.run(ui),
            Self::Reset(args) => args.run(ui),
            Self::Backup(args) => args.run(ui),
            Self::Restore(args) => args.run(ui),
            Self::Inspect(args) => args.run(ui),
            Self::Verify(args) => args.run(ui),
            Self::Sign(args) => args.run(ui),
            Self::Sbom(args) => args.run(ui),
            Self::Diff(args) => args.run(ui),
            Self::Merge(args) => args.run(ui),
            Self::Push(args) => args.run(ui),
            Self::Prune(args) => args.run(ui),
            Self::Generate(args) => args.run(ui, cli()),
        }
    }
}
