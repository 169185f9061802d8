//! The `kbundle` command: arguments, progress and error display.

mod build_args;
mod bundle_args;
mod commands;
mod deliveries;
mod destination;
mod failure;
mod hosts_args;
#[cfg(test)]
mod manual_tests;
mod observer;
mod overwriting;
mod plan_text;
mod progress;
mod report;
mod run_log;
mod spool;
mod table;
mod ui;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::{commands::Command, ui::Ui};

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
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    ui: Ui,
}

fn main() -> ExitCode {
    // ssh runs this program again to ask for passwords and about host keys.
    if let Some(socket) = std::env::var_os(kbundle_engine::transport::ASKPASS_VARIABLE) {
        let prompt = std::env::args_os().nth(1).unwrap_or_default();
        let answered = kbundle_engine::transport::askpass(socket.as_ref(), prompt.as_encoded_bytes());
        return answered.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let matches = Cli::command().get_matches();
    let Cli { command, mut ui } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if !matches!(command, Command::Generate(_)) {
        ui.start_log(matches.subcommand_name().unwrap_or_default());
    }
    let status = match command.run(&ui) {
        Ok(()) => 0,
        Err(failure) => {
            ui.failure(&failure);
            failure.status as u8
        }
    };
    ui.record(format!("exit status {status}"));
    ExitCode::from(status)
}
