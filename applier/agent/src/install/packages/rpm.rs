//! What rpm says about versions and files.

use std::{fs::File, path::Path};

use anyhow::{Result, bail};
use kbundle_bundles::Blob;
use kbundle_protocol::NamedPackage;

use crate::{host::command, store::Store};

macro_rules! version {
    () => {
        "%|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE}"
    };
}

/// Prints `installed NAME VERSION` for each of the names after it that is.
pub const QUERY: [&str; 4] = [
    "rpm",
    "--query",
    "--queryformat",
    concat!("installed %{NAME} ", version!(), "\n"),
];

pub fn query_file(path: &Path, format: &str) -> Result<String> {
    command::run(
        "rpm",
        &[
            "--query",
            "--nosignature",
            "--queryformat",
            format,
            "--package",
            &path.to_string_lossy(),
        ],
    )
}

/// The version that the lock wants.
/// Only the file has the epoch. Until that has arrived, the epoch is taken to be the installed one.
pub fn locked_version(
    store: &Store,
    package: &NamedPackage,
    installed: Option<&str>,
) -> Result<String> {
    let assumed = match installed.and_then(|it| it.split_once(':')) {
        Some((epoch, _)) if !package.version.contains(':') => {
            format!("{epoch}:{}", package.version)
        }
        _ => package.version.clone(),
    };
    let path = store.blob(package.file.digest);
    let has_arrived = || {
        let found = File::open(&path).and_then(Blob::of_reader);
        found.is_ok_and(|it| it == package.file)
    };
    if installed == Some(&assumed) || !has_arrived() {
        return Ok(assumed);
    }
    let format = concat!("version ", version!(), "\n");
    let printed = query_file(&path, format)?;
    let found = printed
        .lines()
        .find_map(|line| line.strip_prefix("version "));
    Ok(found.map_or(assumed, str::to_owned))
}

/// The parts of `[EPOCH:]VERSION[-RELEASE]`.
pub fn split(text: &str) -> [&str; 3] {
    let (epoch, rest) = text.split_once(':').unwrap_or(("0", text));
    let (version, release) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, version, release]
}

/// Part by part, since rpm before 4.16 does not take a version apart itself.
pub fn is_below(version: &str, other: &str) -> Result<bool> {
    let parts = split(version).into_iter().zip(split(other));
    for (left, right) in parts.filter(|(left, right)| left != right) {
        let mut compare = command::new("rpm");
        // In the environment, they cannot be taken for macros or Lua.
        compare.env("LEFT", left).env("RIGHT", right).args([
            "--eval",
            r#"%{lua:print(rpm.vercmp(os.getenv("LEFT"), os.getenv("RIGHT")))}"#,
        ]);
        let answer = command::attempt(compare)?.text;
        match answer.lines().last() {
            Some("0") => {}
            Some("-1") => return Ok(true),
            Some("1") => return Ok(false),
            _ => bail!(
                "rpm cannot compare {version} with {other}: {}",
                answer.trim()
            ),
        }
    }
    Ok(false)
}
