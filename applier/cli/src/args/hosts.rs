//! The arguments of every command that reaches hosts, and running the engine with them.

use std::{path::PathBuf, sync::Arc};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use kbundle_engine::{
    Access, Error, Operator, Selection,
    transport::{Agents, Dialer, Passwords},
};
use kbundle_manifests::{Check, inventory::Inventory};

use crate::{
    failure::{Failure, Result},
    output::{progress::Progress, ui::Ui},
};

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

#[derive(clap::Args)]
pub struct HostsArgs {
    /// The inventory
    #[arg(long, value_name = "FILE", default_value = "hosts.toml")]
    hosts: PathBuf,
    /// Leave these hosts alone: names, addresses, groups or roles
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    exclude: Vec<String>,
    /// Trust and remember the keys of hosts not yet known. A changed key is still refused
    #[arg(long)]
    accept_new_host_keys: bool,
}

impl HostsArgs {
    pub fn path(&self) -> &std::path::Path {
        &self.hosts
    }

    pub fn inventory(&self, ui: &Ui) -> Result<Inventory> {
        let inventory = Inventory::read(&self.hosts).map_err(Failure::misuse)?;
        inventory
            .warnings
            .iter()
            .for_each(|warning| ui.warn(warning));
        Ok(inventory)
    }

    /// Runs one of the engine's commands on the hosts that `limit` names, or on all.
    pub fn run<T>(
        &self,
        inventory: &Inventory,
        limit: &[String],
        progress: &Arc<Progress>,
        command: impl AsyncFnOnce(&Access) -> std::result::Result<T, Error>,
    ) -> Result<T> {
        let selection = Selection::new(limit.to_vec(), self.exclude.clone());
        run(
            inventory,
            selection,
            self.accept_new_host_keys,
            progress,
            command,
        )
    }
}

pub fn run<T>(
    inventory: &Inventory,
    selection: Selection,
    accept_new_host_keys: bool,
    progress: &Arc<Progress>,
    command: impl AsyncFnOnce(&Access) -> std::result::Result<T, Error>,
) -> Result<T> {
    let (agents, operator) = (agents(), Operator(progress.clone()));
    let passwords = Passwords::new(operator.clone());
    let run = async {
        let dialer = Dialer::new(&agents, &passwords, accept_new_host_keys)?;
        let access = Access {
            inventory,
            selection,
            transport: &dialer,
            passwords: &passwords,
            operator,
        };
        command(&access).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(run);
    // After Ctrl-C, a question may still be waiting for its answer.
    runtime.shutdown_background();
    progress.end();
    result.map_err(|stop| failure(stop, progress.ui()))
}

#[derive(clap::Args)]
pub struct Waivers {
    /// Go on although this check fails
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = waivable(), hide_possible_values = true)]
    skip_check: Vec<Check>,
}

impl Waivers {
    pub fn add_to(&self, inventory: &mut Inventory) {
        for host in &mut inventory.hosts {
            host.skip_checks.extend(&self.skip_check);
        }
    }
}

fn failure(stop: Error, ui: &Ui) -> Failure {
    match stop {
        Error::Misuse(_) => Failure::misuse(stop),
        Error::Interrupted => anyhow::Error::from(stop).into(),
        Error::Failed(error) => error.into(),
        Error::Blocked(ref blockers) => match blockers
            .iter()
            .try_for_each(|blocker| ui.problem("blocker", blocker))
        {
            Ok(()) => Failure::refused(stop),
            Err(failure) => failure,
        },
    }
}

/// The embedded agent, and those for other platforms that lie beside this program.
fn agents() -> Agents {
    Agents::find(AGENT, &std::env::current_exe().unwrap_or_default())
}

fn waivable() -> impl TypedValueParser<Value = Check> {
    PossibleValuesParser::new(Check::waivable_names())
        .try_map(|name| Check::waivable(&name).ok_or("it cannot be waived"))
}

#[cfg(test)]
mod tests {
    /// It crosses the network to every host.
    #[test]
    fn the_agent_is_under_two_megabytes_compressed() {
        let size = zstd::encode_all(super::AGENT, 9).unwrap().len();
        assert!((500_000..2_000_000).contains(&size), "{size}");
    }
}
