use std::{path::PathBuf, sync::Arc};

use kbundle_engine::Backup;

use super::apply::check_packs;
use crate::{
    args::{
        bundle::{self, Trust},
        hosts::{HostsArgs, Waivers},
    },
    failure::{Failure, Result},
    output::{progress::Progress, report::ConfirmedPlanArgs, ui::Ui},
};

/// Rebuild the control planes from a backup, on the same hosts or on new ones
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle restore dc1.backup --hosts hosts.toml --confirm dc1
  kbundle restore dc1.backup --bundle edge.kb --hosts hosts.toml --confirm dc1")]
pub struct Args {
    /// What `kbundle backup` wrote
    #[arg(value_name = "FILE")]
    backup: PathBuf,
    /// The cluster's bundle, for hosts that do not keep it
    #[arg(long)]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    hosts: HostsArgs,
    #[command(flatten)]
    waivers: Waivers,
    #[command(flatten)]
    consent: ConfirmedPlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let mut inventory = self.hosts.inventory(ui)?;
        self.waivers.add_to(&mut inventory);
        let backup = Backup::open(&self.backup).map_err(Failure::unopened)?;
        self.trust.add_to(&mut inventory);
        let signers = inventory.signers.as_deref();
        let opened = self
            .bundle
            .as_deref()
            .map(|path| bundle::open(path, signers, ui))
            .transpose()?;
        // A signature has covered every byte already.
        if let Some((bundle, None)) = &opened {
            check_packs(bundle, ui).map_err(Failure::refused)?;
        }
        let bundle = opened.as_ref().map(|(bundle, _)| bundle);

        let progress = Arc::new(Progress::new(ui));
        let (confirmed, control) = (
            self.consent.confirm.as_deref(),
            self.consent.control(&progress),
        );
        let report = self.hosts.run(&inventory, &[], &progress, async |access| {
            kbundle_engine::restore(&backup, bundle, access, confirmed, control).await
        })?;
        let success = format!(
            "Restored {} to how it was at {}",
            backup.cluster(),
            backup.created()
        );
        self.consent
            .plan
            .report("restored", &report, &progress, success)
    }
}
