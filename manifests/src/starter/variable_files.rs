//! The files in Ansible's `group_vars` and `host_vars`.

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::tree::Tree;
use crate::{Error, Source, yaml::Budget};

const ENDINGS: [&str; 4] = ["", ".yml", ".yaml", ".json"];

/// The variables that `directory` has for a group or host.
pub fn read(directory: &Path, name: &str, budget: &mut Budget) -> Result<Tree, Error> {
    let mut variables = Tree::default();
    if name.contains('/') || name.starts_with('.') {
        return Ok(variables);
    }
    for path in paths(directory, name) {
        let source = Source::read(&path)?;
        if source.text().starts_with("$ANSIBLE_VAULT") {
            let vault = format!("the vault {}", path.display());
            variables.overlay(&Tree::of(&vault, true.into()));
        } else {
            for document in Tree::documents(&source, budget)? {
                variables.overlay(&document);
            }
        }
    }
    Ok(variables)
}

/// Ansible stops at the first of the endings that exists, and reads a directory whole, in order.
fn paths(directory: &Path, name: &str) -> Vec<PathBuf> {
    let candidates = ENDINGS.map(|ending| directory.join(format!("{name}{ending}")));
    let Some(root) = candidates.iter().find(|path| path.exists()) else {
        return Vec::new();
    };
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
    let entries = walk
        .into_iter()
        .filter_entry(|it| it.depth() == 0 || counts(it));
    let path = |entry: walkdir::Result<DirEntry>| match entry {
        Ok(entry) => entry.file_type().is_file().then(|| entry.into_path()),
        // Reading it says what is wrong. A link to nowhere, such as an editor's lock, holds nothing.
        Err(error) => error.path().filter(|it| it.exists()).map(Path::to_owned),
    };
    entries.filter_map(path).collect()
}

fn counts(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    let ending = name.rfind('.').map_or("", |at| &name[at..]);
    let is_known = match entry.file_type().is_dir() {
        true => ending.is_empty(),
        false => ENDINGS.contains(&ending),
    };
    is_known && !name.starts_with('.') && !name.ends_with('~')
}
