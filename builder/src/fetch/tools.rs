//! Runs the distributions' tools, for packages and the ISOs that hold them.

use std::{
    fs::File,
    io::{self, Seek},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::store::Store;

pub const BSDTAR: &str = "bsdtar (libarchive-tools)";

/// What a tool printed. `package` provides it.
pub fn run(mut tool: Command, package: &str) -> Result<String> {
    let name = tool.get_program().display().to_string();
    let output = match tool.env("LC_ALL", "C").output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!(
                "locking them takes {name}: install {package}, or run `kbundle lock` in a container that has it"
            )
        }
        result => result.with_context(|| format!("running {name}"))?,
    };
    let [printed, complaint] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(
        output.status.success(),
        "{name} failed:\n{}",
        format!("{printed}{complaint}").trim()
    );
    Ok(printed.into_owned())
}

pub fn iso_member(image: &Path, member: &str, store: &Store) -> Result<File> {
    let mut file = store.temporary()?.into_file();
    let mut extract = Command::new("bsdtar");
    extract
        .arg("-xqOf")
        .arg(image)
        .args(["--", member])
        .stdout(file.try_clone()?);
    run(extract, BSDTAR)?;
    file.rewind()?;
    Ok(file)
}
