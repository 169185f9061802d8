//! The small program that kbundle runs on hosts.
//!
//! `serve` answers the operator over stdin and stdout for one run. The other commands are what the
//! systemd units that kbundle installs call.

mod backup;
mod host;
mod install;
mod kube;
mod maintenance;
mod net;
pub mod parsers;
mod reconcile;
mod registry;
mod reset;
mod rpc;
mod state;
mod store;
mod trees;
mod vip;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

#[derive(Parser)]
#[command(version = kbundle_protocol::RELEASE, about = "The program that kbundle runs on hosts")]
enum Command {
    /// Answer kbundle over stdin and stdout
    Serve(rpc::serve::Flags),
    /// Print this program's own SHA-256
    Digest,
    /// Keep a virtual IP in front of the healthy API servers
    Care(vip::Flags),
    /// Keep routes, sysctls and the API's name as kbundle set them
    Upkeep,
    /// Renew a control plane's certificates, back it up, defragment its etcd and hold the floating IP
    Maintain { store: PathBuf },
    /// Import the bundle's images that containerd has lost
    RestoreImages { store: PathBuf },
    /// Serve the store's images to this node's containerd
    Registry { store: PathBuf },
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(flags) => rpc::serve::run(flags),
        Command::Digest => host::own_program::digest().map(|digest| println!("{}", digest.hex())),
        Command::Care(flags) => vip::run(flags),
        Command::Upkeep => reconcile::run(),
        Command::Maintain { store } => maintenance::run(&store::Store::at(store)),
        Command::Registry { store } => registry::run(store::Store::at(store)),
        Command::RestoreImages { store } => install::images::restore(&store::Store::at(store)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kbundle-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
