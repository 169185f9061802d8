//! The manual of the first release, from the repository's history.

use std::process::Command;

/// The first release's commit.
pub const FIRST_RELEASE: &str = "f418786";

fn git(arguments: &[&str]) -> String {
    let mut git = Command::new("git");
    git.args(["-c", "safe.directory=*", "-C", env!("CARGO_MANIFEST_DIR")]);
    let output = git.args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "this needs the whole history: {output:?}"
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The text of those pages whose paths end so.
pub fn first_manual(ending: &str) -> String {
    let paths = git(&[
        "ls-tree",
        "-r",
        "--full-tree",
        "--name-only",
        FIRST_RELEASE,
        "README.md",
        "docs",
    ]);
    let pages = paths.lines().filter(|it| it.ends_with(ending));
    pages
        .map(|path| git(&["show", &format!("{FIRST_RELEASE}:{path}")]))
        .collect()
}
