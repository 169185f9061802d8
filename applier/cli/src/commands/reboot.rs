use std::{path::PathBuf, sync::Arc, time::Duration};

use kbundle_engine::{RebootOptions, host_list};
use kbundle_manifests::Source;

use crate::{
    args::hosts::{HostsArgs, Waivers},
    failure::{Failure, Result},
    output::{progress::Progress, report::PlanArgs, ui::Ui},
};

/// Drain, reboot and probe each node in turn, with a script for its patches
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle reboot --hosts hosts.toml --run patch.sh
  kbundle reboot --if-needed --limit worker")]
pub struct Args {
    /// Run this script on each node as root, between its drain and its reboot
    #[arg(long, value_name = "SCRIPT")]
    run: Option<PathBuf>,
    /// Only the hosts whose OS asks for a reboot now
    #[arg(long)]
    if_needed: bool,
    /// How long a host may take until SSH answers again
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    hosts: HostsArgs,
    /// Only these hosts: names, addresses, groups or roles
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    limit: Vec<String>,
    #[command(flatten)]
    waivers: Waivers,
    #[command(flatten)]
    plan: PlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let script = self
            .run
            .as_deref()
            .map(Source::read)
            .transpose()
            .map_err(Failure::misuse)?;
        let options = RebootOptions {
            script: script.map(|it| it.text().to_owned()),
            if_needed: self.if_needed,
            timeout: self.timeout,
        };
        let mut inventory = self.hosts.inventory(ui)?;
        self.waivers.add_to(&mut inventory);
        let progress = Arc::new(Progress::new(ui));
        let control = self.plan.control(&progress);
        let report = self
            .hosts
            .run(&inventory, &self.limit, &progress, async |access| {
                kbundle_engine::reboot(access, &options, control).await
            })?;
        let had_a_turn = |host: &&String| {
            report
                .steps
                .iter()
                .any(|step| step.host.as_ref() == Some(host))
        };
        let rebooted = Vec::from_iter(report.hosts.iter().filter(had_a_turn));
        let success = match rebooted.is_empty() {
            true => "Nothing to do: no host is due for a reboot".to_owned(),
            false => format!("Rebooted {}", host_list(&rebooted)),
        };
        self.plan.report("rebooted", &report, &progress, success)
    }
}
