//! The small program that kbundle runs on hosts.

mod keeper;
#[allow(dead_code, unused_imports, reason = "its callers have yet to land")]
mod net;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Keep a virtual IP in front of the healthy API servers
    Care(keeper::Flags),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Care(flags) => keeper::run(flags),
    }
}
