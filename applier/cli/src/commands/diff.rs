use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use kbundle_builder::review::diff;
use kbundle_bundles::Lock;
use serde_json::json;

use crate::{
    args::{build::read_lock, bundle::Trust},
    failure::Result,
    output::ui::Ui,
};

/// Show what was added, removed and changed between two bundles or locks
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle diff edge-1.kb edge-2.kb
  kbundle diff edge-1.kb kbundle.lock")]
pub struct Args {
    /// The earlier bundle or lock
    a: PathBuf,
    /// The later one
    b: PathBuf,
    #[command(flatten)]
    trust: Trust,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let changes = diff(&self.contents(&self.a, ui)?, &self.contents(&self.b, ui)?);
        let text = match changes.is_empty() {
            true => "No differences".to_owned(),
            false => changes.iter().map(|change| format!("{change}\n")).collect(),
        };
        ui.result("diff", &json!({ "changes": changes }), text)
    }

    fn contents(&self, path: &Path, ui: &Ui) -> Result<Lock> {
        match is_lock(path) {
            true => read_lock(path),
            false => Ok(self.trust.open(path, ui)?.lock().clone()),
        }
    }
}

/// A bundle is a regular file with zeros in its first header; a lock is text, perhaps from a pipe.
fn is_lock(path: &Path) -> bool {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("lock") => return true,
        // Or a lock under a bundle's name would get past --signers.
        Some("kb" | "001") => return false,
        _ => {}
    }
    if !path.is_file() {
        return path.exists();
    }
    let mut start = [0; 100];
    File::open(path)
        .and_then(|mut file| file.read_exact(&mut start))
        .is_ok()
        && !start.contains(&0)
}
