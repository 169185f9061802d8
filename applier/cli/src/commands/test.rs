use std::{path::PathBuf, sync::Arc, time::Instant};

use anyhow::anyhow;
use bytesize::ByteSize;
use kbundle_bundles::{Addon, Platform};
use kbundle_engine::{
    Selection, TrialOptions, count,
    machine::{Hardware, Machine},
};
use kbundle_manifests::{Source, inventory::Inventory};
use serde_json::json;

use super::apply::check_packs;
use crate::{
    args::{
        bundle::{BundleArgs, require_full},
        hosts::{self, Waivers},
    },
    failure::{Failure, Result},
    output::{progress::Progress, ui::Ui},
};

/// Prove a bundle before it crosses the gap: apply it to a virtual machine that has no route out
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle test edge.kb --image debian-13-genericcloud-amd64.qcow2
  kbundle test edge.kb --image os.qcow2 --hosts hosts.toml --run smoke.sh

Exit status: 0 it works, 1 it failed or lacks an image, 2 or 3 it did not begin")]
pub struct Args {
    #[command(flatten)]
    bundle: BundleArgs,
    /// The site's OS as a cloud image, with cloud-init. It is not changed
    #[arg(long, value_name = "DISK")]
    image: PathBuf,
    /// Take the cluster's settings and the add-ons' values from this inventory. Its hosts are not touched
    #[arg(long, value_name = "FILE")]
    hosts: Option<PathBuf>,
    /// Run this script on the node as root, with kubectl, once all pods are ready
    #[arg(long, value_name = "SCRIPT")]
    run: Option<PathBuf>,
    /// Give the node the packages, files and hooks of these groups too; `worker` is one
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    group: Vec<String>,
    /// How long no pod may change, so that operators have started theirs
    #[arg(long, value_name = "TIME", default_value = "30s")]
    settle: humantime::Duration,
    /// The image's: linux/amd64 or linux/arm64 [default: this machine's, if the bundle has it]
    #[arg(long)]
    platform: Option<Platform>,
    /// The machine's processors
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..))]
    cpus: u16,
    /// The machine's memory
    #[arg(long, value_name = "SIZE", default_value = "4GiB")]
    memory: ByteSize,
    /// Boot from this UEFI firmware, such as OVMF.fd
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    #[command(flatten)]
    waivers: Waivers,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let (began, progress) = (Instant::now(), Arc::new(Progress::new(ui)));
        let read = |path: &Option<PathBuf>| {
            path.as_deref()
                .map(Source::read)
                .transpose()
                .map_err(Failure::misuse)
        };
        let (site, script) = (read(&self.hosts)?, read(&self.run)?);
        let bundle = self.bundle.open(ui)?;
        require_full(&bundle)?;
        let (lock, native) = (
            bundle.lock(),
            Platform::from_machine(std::env::consts::ARCH),
        );
        let platform = self
            .platform
            .or(native.filter(|it| lock.platforms.contains(it)))
            .or(lock.platforms.first().copied());
        let Some(platform) = platform.filter(|it| lock.platforms.contains(it)) else {
            return Err(Failure::misuse(anyhow!(
                "the bundle lacks that platform; `kbundle inspect` lists those that it has"
            )));
        };
        let unpacked: u64 = bundle.packs().iter().map(|pack| pack.plain_size()).sum();
        let hardware = Hardware {
            platform,
            cpus: self.cpus,
            memory_bytes: self.memory.0,
            further_disk_bytes: 5 * unpacked + (20 << 30),
            firmware: self.firmware,
        };
        let machine = Machine::new(&self.image, hardware).map_err(Failure::misuse)?;
        let mut inventory = Inventory::single_node(site.as_ref(), machine.host(), &self.group)
            .map_err(Failure::misuse)?;
        self.waivers.add_to(&mut inventory);
        check_packs(&bundle, ui).map_err(Failure::refused)?;

        let options = TrialOptions {
            script: script.map(|it| it.text().to_owned()),
            quiet_time: *self.settle,
            verbosity: ui.verbose,
        };
        let trial = hosts::run(
            &inventory,
            Selection::default(),
            false,
            &progress,
            async |access| kbundle_engine::trial(&bundle, &machine, access, &options).await,
        )?;

        trial
            .failures
            .iter()
            .try_for_each(|failure| ui.problem("failure", failure))?;
        let (what, missing) = (
            format!("{} {}", lock.name, lock.version),
            &trial.missing_images,
        );
        let is_enabled = |addon: &&Addon| {
            inventory
                .addons
                .get(&addon.name)
                .is_none_or(|it| it.enabled)
        };
        let passed = trial.failures.is_empty() && missing.is_empty();
        let mut text = trial
            .output
            .clone()
            .map(|it| format!("The script printed:\n{}\n", it.trim_end()))
            .unwrap_or_default();
        if !missing.is_empty() {
            let lines = String::from_iter(missing.iter().map(|name| format!("  \"{name}\",\n")));
            text += &format!(
                "These images were asked for, and the bundle lacks them:\nimages = [\n{lines}]\n"
            );
        }
        text += &match passed {
            true => format!(
                "{what} works offline (Kubernetes {}, {}, {:.0} s)",
                lock.kubernetes,
                count(lock.addons.iter().filter(is_enabled).count(), "add-on"),
                began.elapsed().as_secs_f64()
            ),
            false => format!("{what} does not work offline"),
        };
        let value = json!({"bundle": bundle.id(), "passed": passed, "failures": trial.failures, "missing-images": missing, "output": trial.output});
        ui.result("tested", &value, text)?;
        match passed {
            true => Ok(()),
            false => Err(anyhow!(
                "{} and {}, as shown above",
                count(trial.failures.len(), "failure"),
                count(missing.len(), "missing image")
            )
            .into()),
        }
    }
}
