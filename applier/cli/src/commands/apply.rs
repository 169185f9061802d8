use std::{sync::Arc, time::Instant};

use kbundle_bundles::Bundle;
use kbundle_engine::{Goal, MediaCheck, Options, Origin, count};
use rayon::prelude::*;

use crate::{
    args::{
        bundle::BundleArgs,
        hosts::{HostsArgs, Waivers},
    },
    failure::Result,
    output::{progress::Progress, report::PlanArgs, ui::Ui},
};

/// Create a cluster from a bundle, grow it, upgrade it or mend it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle apply edge.kb --hosts hosts.toml --dry-run
  kbundle apply edge.kb --hosts hosts.toml --exclude w7
  kbundle apply 3f9a61c07b2e    # roll back to a bundle that the hosts keep")]
pub struct Args {
    #[command(flatten)]
    rollout: Rollout,
    #[command(flatten)]
    plan: PlanArgs,
}

/// What `apply`, `stage` and `adopt` share.
#[derive(clap::Args)]
pub struct Rollout {
    #[command(flatten)]
    bundle: BundleArgs,
    #[command(flatten)]
    hosts: HostsArgs,
    /// Change only these hosts: names, addresses, groups or roles
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    limit: Vec<String>,
    /// Hash installed programs and the hosts' stores again, and replace what is damaged
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    waivers: Waivers,
    /// Let hosts pass the bundle on to each other, so that your link carries it about once
    #[arg(long)]
    relay: bool,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        self.rollout.run(Goal::Apply, &self.plan, ui)
    }
}

impl Rollout {
    pub fn run(self, goal: Goal, plan: &PlanArgs, ui: &Ui) -> Result {
        let (began, progress) = (Instant::now(), Arc::new(Progress::new(ui)));
        let mut inventory = self.hosts.inventory(ui)?;
        inventory.relay.enabled |= self.relay;
        self.waivers.add_to(&mut inventory);
        self.bundle.trust.add_to(&mut inventory);
        let bundle;
        let origin = match self.bundle.id_digits() {
            Some(digits) => Origin::Stored(digits),
            None => {
                let (opened, signer) = self.bundle.open_with(inventory.signers.as_deref(), ui)?;
                bundle = Arc::new(opened);
                let (media, ui) = (bundle.clone(), ui.clone());
                let check: MediaCheck = Box::new(move || Ok(check_packs(&media, &ui)?));
                // A signature has covered every byte already.
                Origin::Media(&bundle, signer.is_none().then_some(check))
            }
        };

        let options = Options {
            goal,
            repair: self.repair,
            control: plan.control(&progress),
        };
        let (report, lock) =
            self.hosts
                .run(&inventory, &self.limit, &progress, async |access| {
                    kbundle_engine::apply(origin, access, options).await
                })?;

        let hosts = count(report.hosts.len(), "host");
        let (what, seconds) = (
            format!("{} {}", lock.name, lock.version),
            began.elapsed().as_secs_f64(),
        );
        let success = match goal {
            Goal::Adopt if report.steps.is_empty() => {
                "Nothing to do: these hosts have no node that is not kbundle's".to_owned()
            }
            Goal::Adopt => format!("Adopted {hosts} of {} in {seconds:.0} s", report.cluster),
            _ if report.steps.is_empty() => format!("Nothing to do: {what} is on {hosts}"),
            Goal::Stage => format!("Staged {what} on {hosts} in {seconds:.0} s"),
            Goal::Apply => format!(
                "Applied {what} (Kubernetes {}) to {hosts} of {} in {seconds:.0} s",
                lock.kubernetes, report.cluster
            ),
        };
        let kind = match goal {
            Goal::Stage => "staged",
            Goal::Apply => "applied",
            Goal::Adopt => "adopted",
        };
        plan.report(kind, &report, &progress, success)
    }
}

/// Hosts check what they get, but damaged media should stop a run before its first change.
pub fn check_packs(bundle: &Bundle, ui: &Ui) -> Result<(), kbundle_bundles::Error> {
    let bar = ui.bar("Checking the bundle", Some(bundle.size()));
    let check = |pack| {
        bundle
            .check_pack(pack)
            .map(|()| bar.inc(pack.compressed.size))
    };
    bundle.packs().par_iter().try_for_each(check)
}
