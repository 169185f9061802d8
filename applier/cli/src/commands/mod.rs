//! One file for each subcommand.

mod sign;
mod verify;

use crate::{failure::Result, ui::Ui};

#[derive(clap::Subcommand)]
pub enum Command {
    Verify(verify::Args),
    Sign(sign::Args),
}

impl Command {
    pub fn run(self, ui: &Ui) -> Result {
        match self {
            Self::Verify(args) => args.run(ui),
            Self::Sign(args) => args.run(ui),
        }
    }
}
