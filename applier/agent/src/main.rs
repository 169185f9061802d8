//! The small program that kbundle runs on hosts.
//!
//! `serve` answers the operator over stdin and stdout for one run. The other commands are what the
//! systemd units that kbundle installs call.

mod certificates;
mod cgroups;
mod checkpoint;
mod client;
mod collect;
mod command;
mod components;
mod damage;
mod diagnosis;
mod erase;
mod etcd_guard;
mod facts;
mod files;
#[cfg(test)]
mod format_tests;
mod hosts_file;
mod http;
mod images;
mod intake;
mod keeper;
mod kubeadm;
mod ledger;
mod logs;
mod net;
mod own_program;
mod packages;
mod parts;
mod probe;
mod programs;
mod reach;
mod renewal;
mod reply;
mod reseed;
mod runs;
mod script;
mod serve;
mod session;
mod site_files;
mod snapshot;
mod store;
mod systemd;
mod upkeep;
mod vitals;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

#[derive(Parser)]
#[command(version = kbundle_protocol::RELEASE, about = "The program that kbundle runs on hosts")]
enum Command {
    /// Answer kbundle over stdin and stdout
    Serve(serve::Flags),
    /// Print this program's own SHA-256
    Digest,
    /// Keep a virtual IP in front of the healthy API servers
    Care(keeper::Flags),
    /// Keep routes, sysctls and the API's name as kbundle set them
    Upkeep,
    /// Import the bundle's images that containerd has lost
    RestoreImages { store: PathBuf },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(flags) => serve::run(flags),
        Command::Digest => own_program::digest().map(|digest| println!("{}", digest.hex())),
        Command::Care(flags) => keeper::run(flags),
        Command::Upkeep => upkeep::run(),
        Command::RestoreImages { store } => images::restore(&store::Store::at(store)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kbundle-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
