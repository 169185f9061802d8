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

/// Rebuild the control planes from a backup or a survivor, on the same hosts or on new ones
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle restore dc1.backup --hosts hosts.toml --confirm dc1
  kbundle restore dc1.backup --bundle edge.kb --hosts hosts.toml --confirm dc1
  kbundle restore --from-host cp2 --hosts hosts.toml --confirm dc1")]
pub struct Args {
    /// What `kbundle backup` wrote
    #[arg(value_name = "FILE", required_unless_present = "from_host")]
    backup: Option<PathBuf>,
    /// Take this control plane's own data instead, or its newest backup where that is gone
    #[arg(long, value_name = "NAME", conflicts_with = "backup")]
    from_host: Option<String>,
    /// A private key of age's or SSH's that opens an encrypted backup
    #[arg(long, short, value_name = "FILE", conflicts_with = "from_host")]
    identity: Vec<PathBuf>,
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
        let file = self
            .backup
            .as_deref()
            .map(|path| Backup::open(path, &self.identity));
        let file = file.transpose().map_err(Failure::unopened)?;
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
        let (report, backup) = self.hosts.run(&inventory, &[], &progress, async |access| {
            let backup = match file {
                Some(backup) => backup,
                None => {
                    kbundle_engine::from_host(
                        access,
                        self.from_host.as_deref().unwrap_or_default(),
                        confirmed,
                        control.dry_run,
                    )
                    .await?
                }
            };
            Ok((
                kbundle_engine::restore(&backup, bundle, access, confirmed, control).await?,
                backup,
            ))
        })?;
        let success = format!(
            "Restored {} to {}",
            backup.cluster(),
            backup.state_in_words()
        );
        self.consent
            .plan
            .report("restored", &report, &progress, success)
    }
}
