//! The `kbundle` command: arguments, progress and error display.

mod args;
mod commands;
mod failure;
#[cfg(test)]
mod manual_tests;
mod output;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use commands::Command;
use output::ui::Ui;

/// Builds reproducible Kubernetes bundles and applies them to offline hosts
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:
  kbundle init
  kbundle build -o edge.kb
  kbundle apply edge.kb --hosts hosts.toml

Exit status: 0 success, 1 failed, 2 misuse, 3 refused with nothing changed"
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    ui: Ui,
}

fn main() -> ExitCode {
    // ssh runs this program again to ask for passwords and about host keys.
    if let Some(socket) = std::env::var_os(kbundle_engine::transport::ASKPASS_VARIABLE) {
        let prompt = std::env::args_os().nth(1).unwrap_or_default();
        let answered =
            kbundle_engine::transport::askpass(socket.as_ref(), prompt.as_encoded_bytes());
        return answered.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let matches = Cli::command().get_matches();
    let Cli { command, mut ui } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if !matches!(command, Command::Generate(_)) {
        ui.start_log(matches.subcommand_name().unwrap_or_default());
    }
    let status = match command.run(&ui, Cli::command) {
        Ok(()) => 0,
        Err(failure) => {
            ui.failure(&failure);
            failure.status as u8
        }
    };
    ui.record(format!("exit status {status}"));
    ExitCode::from(status)
}
