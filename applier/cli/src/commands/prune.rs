use std::{collections::HashSet, path::PathBuf, time::Duration};

use kbundle_builder::Store;

use crate::{
    args::build::read_lock,
    failure::Result,
    output::{build_progress::size, ui::Ui},
};

/// Free space in the local store
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle prune
  kbundle prune --days 0 --keep kbundle.lock")]
pub struct Args {
    /// Remove what no build has used for this many days; 0 removes everything
    #[arg(long, default_value_t = 30)]
    days: u32,
    /// Keep what this lock needs to build offline; repeatable
    #[arg(long, value_name = "LOCK")]
    keep: Vec<PathBuf>,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let mut keep = HashSet::new();
        for path in &self.keep {
            keep.extend(read_lock(path)?.blobs().iter().map(|blob| blob.digest));
        }
        let root = Store::default_root()?;
        let pruned = Store::open(&root)?.prune(Duration::from_hours(24) * self.days, &keep)?;
        let (removed, kept) = (size(pruned.removed_bytes), size(pruned.kept_bytes));
        ui.result(
            "pruned",
            &pruned,
            format!("Removed {removed} from {}; {kept} remain", root.display()),
        )
    }
}
