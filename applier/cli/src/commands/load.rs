use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Instant};

use kbundle_builder::{Store, pack_archives};
use kbundle_engine::count;
use kbundle_manifests::manifest::ImageName;

use crate::{
    args::hosts::{HostsArgs, Waivers},
    failure::{Failure, Result},
    output::{progress::Progress, report::PlanArgs, ui::Ui},
};

/// Put images from `docker save` or an OCI layout on the nodes, and keep them for nodes that join later
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle load web.tar --hosts hosts.toml
  kbundle load layout --name example.com/web:1.4
  kbundle load --forget example.com/web:1.3")]
pub struct Args {
    /// Tar files, plain or compressed, or directories
    #[arg(value_name = "IMAGE-ARCHIVE", required_unless_present = "forget")]
    archives: Vec<PathBuf>,
    /// What pods call the image, in place of the name that its archive has
    #[arg(long, value_name = "IMAGE", requires = "archives")]
    name: Option<ImageName>,
    /// No longer keep this loaded image; repeatable
    #[arg(long, value_name = "IMAGE", conflicts_with = "archives")]
    forget: Vec<ImageName>,
    #[command(flatten)]
    hosts: HostsArgs,
    #[command(flatten)]
    waivers: Waivers,
    #[command(flatten)]
    plan: PlanArgs,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let (began, progress) = (Instant::now(), Arc::new(Progress::new(ui)));
        let mut inventory = self.hosts.inventory(ui)?;
        self.waivers.add_to(&mut inventory);
        let store = Store::open(&Store::default_root()?)?;
        let scratch = store.scratch()?;
        let pack = || pack_archives(&self.archives, self.name.as_ref(), scratch.path(), ui);
        let media = self
            .forget
            .is_empty()
            .then(pack)
            .transpose()
            .map_err(Failure::unopened)?;
        let forgotten = Vec::from_iter(self.forget.iter().map(|it| it.identity().to_string()));
        let control = self.plan.control(&progress);
        let report = self.hosts.run(&inventory, &[], &progress, async |access| {
            kbundle_engine::load(media.as_ref(), &forgotten, access, control).await
        })?;

        let names = Vec::from_iter(BTreeSet::from_iter(
            media
                .iter()
                .flat_map(|it| &it.lock().images)
                .map(|it| it.name()),
        ));
        let (names, hosts) = (names.join(", "), count(report.hosts.len(), "host"));
        let success = match media {
            None => format!("Forgot {}", forgotten.join(", ")),
            Some(_) if report.steps.is_empty() => {
                format!("Nothing to do: {hosts} already got {names}")
            }
            Some(_) => format!(
                "Loaded {names} on {hosts} in {:.0} s",
                began.elapsed().as_secs_f64()
            ),
        };
        self.plan.report("loaded", &report, &progress, success)
    }
}
