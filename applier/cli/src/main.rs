//! The `kbundle` command: arguments, progress and error display.

mod build_args;
mod bundle_args;
mod commands;
mod deliveries;
mod failure;
mod hosts_args;
mod observer;
mod progress;
mod report;
mod table;
mod ui;

use std::process::ExitCode;

use clap::Parser;

use crate::{commands::Command, ui::Ui};

/// Builds reproducible Kubernetes bundles and applies them to offline hosts
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:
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
    if let Some(socket) = std::env::var_os(kbundle_engine::ASKPASS_VARIABLE) {
        let prompt = std::env::args_os().nth(1).unwrap_or_default();
        let answered = kbundle_engine::askpass(socket.as_ref(), prompt.as_encoded_bytes());
        return answered.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let Cli { command, ui } = Cli::parse();
    match command.run(&ui) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            ui.failure(&failure);
            ExitCode::from(failure.status as u8)
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_help_has_an_example() {
        let cli = super::Cli::command();
        cli.clone().debug_assert();
        let mut pending = vec![&cli];
        while let Some(command) = pending.pop() {
            let help = command.clone().render_long_help().to_string();
            assert!(help.contains("Example"), "{}", command.get_name());
            pending.extend(command.get_subcommands());
        }
    }
}
