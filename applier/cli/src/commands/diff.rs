use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use kbundle_builder::{
    Store,
    review::{TextChange, diff, text_changes},
};
use kbundle_bundles::{Bundle, Lock};
use kbundle_planner::render::diff::of_texts;
use serde::Serialize;
use serde_json::json;

use crate::{
    args::{build::read_lock, bundle::Trust},
    failure::{Failure, Result},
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
        let (old, new) = (self.contents(&self.a, ui)?, self.contents(&self.b, ui)?);
        let changes = diff(&old.0, &new.0);
        let bundles = Vec::from_iter([&old.1, &new.1].into_iter().flatten());
        // What a lock or a delta lacks is in the store, if it was made here.
        let is_whole = bundles.len() == 2 && bundles.iter().all(|it| it.base().is_none());
        let root = Store::default_root()
            .ok()
            .filter(|it| !is_whole && it.exists());
        let store = root.and_then(|it| Store::open(&it).ok());
        let texts =
            text_changes(&old.0, &new.0, &bundles, store.as_ref()).map_err(Failure::of_bundle)?;
        let texts = Vec::from_iter(texts.into_iter().map(Text::of));
        let mut text: String = match changes.is_empty() {
            true => "No differences".to_owned(),
            false => changes.iter().map(|change| format!("{change}\n")).collect(),
        };
        text.extend(
            texts
                .iter()
                .map(|it| format!("\n{}\n{}\n", it.name, it.lines.join("\n"))),
        );
        ui.result("diff", &json!({ "changes": changes, "texts": texts }), text)
    }

    fn contents(&self, path: &Path, ui: &Ui) -> Result<(Lock, Option<Bundle>)> {
        if is_lock(path) {
            return Ok((read_lock(path)?, None));
        }
        let bundle = self.trust.open(path, ui)?;
        Ok((bundle.lock().clone(), Some(bundle)))
    }
}

#[derive(Serialize)]
struct Text {
    name: String,
    lines: Vec<String>,
}

impl Text {
    fn of(TextChange { name, sides }: TextChange) -> Self {
        let lines = sides.and_then(|[old, new]| {
            Some(of_texts(&old, &new))
                .filter(|it| !it.is_empty())
                .ok_or("only a secret differs")
        });
        Self {
            name,
            lines: lines.unwrap_or_else(|why| vec![format!("  not shown: {why}")]),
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
