//! Snapshots of a host's files, for tests that something changed nothing.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Host, Run};

/// Each path, with its kind, mode and owner and, unless it is a directory, its size, time of change and target.
pub struct Files(BTreeMap<String, String>);

impl Host {
    /// Everything on the host's disk but its logs.
    pub fn files(&self) -> Files {
        self.files_under(&["/", "/var"])
    }

    /// Everything but logs under these directories, without crossing into other file systems.
    pub fn files_under(&self, directories: &[&str]) -> Files {
        let mut find = self.command("find");
        find.args(directories).args([
            "-xdev",
            "-ignore_readdir_race",
            "-path",
            "/var/log",
            "-prune",
        ]);
        find.args(["-o", "-type", "d", "-printf", r"%p\t%M %U:%G\0"]);
        find.args(["-o", "-printf", r"%p\t%M %U:%G %s %C@ %l\0"]);
        let listing = find.run().text();
        let entries = listing
            .split('\0')
            .filter_map(|entry| entry.rsplit_once('\t'));
        Files(
            entries
                .map(|(path, state)| (path.into(), state.into()))
                .collect(),
        )
    }
}

impl Files {
    /// Lines such as `added /etc/x`, `changed /etc/y` and `removed /etc/z`, sorted by path.
    pub fn changes_since(&self, earlier: &Files) -> Vec<String> {
        let paths: BTreeSet<_> = self.0.keys().chain(earlier.0.keys()).collect();
        let change = |path| match (earlier.0.get(path), self.0.get(path)) {
            (None, _) => Some(format!("added {path}")),
            (_, None) => Some(format!("removed {path}")),
            (before, after) => (before != after).then(|| format!("changed {path}")),
        };
        paths.into_iter().filter_map(change).collect()
    }

    #[track_caller]
    pub fn assert_same_as(&self, earlier: &Files) {
        let changes = self.changes_since(earlier);
        assert!(changes.is_empty(), "files differ:\n{}", changes.join("\n"));
    }
}
