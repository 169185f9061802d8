//! The file in which each run leaves all that it said, or would have said with `-v`.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
use kbundle_bundles::printable;

use super::wrap::is_excerpt;

/// For each command, so that a `status` every minute does not push out the last `apply`.
const KEPT: usize = 50;

pub struct RunLog {
    pub path: PathBuf,
    file: File,
}

impl RunLog {
    pub fn start(command: &str) -> anyhow::Result<Self> {
        let directory = directory().context("there is no home directory")?;
        let time = humantime::format_rfc3339_micros(SystemTime::now())
            .to_string()
            .replace(':', "");
        let path = directory.join(format!("{command}-{time}.log"));
        let file = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)
            .and_then(|()| {
                File::options()
                    .append(true)
                    .create(true)
                    .mode(0o600)
                    .open(&path)
            })
            .with_context(|| format!("writing in {}", directory.display()))?;
        remove_oldest(&directory, command);
        let log = Self { path, file };
        let arguments = env::args_os()
            .skip(1)
            .map(|it| without_credentials(&it.to_string_lossy()));
        log.record(&format!(
            "kbundle {}: {}",
            env!("CARGO_PKG_VERSION"),
            Vec::from_iter(arguments).join(" ")
        ));
        Ok(log)
    }

    pub fn record(&self, text: &str) {
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let lines = String::from_iter(
            printable(text)
                .lines()
                .filter(|line| !is_excerpt(line))
                .map(|line| format!("{time} {line}\n")),
        );
        // A full disk here is no reason to abandon a change to a cluster.
        let _ = (&self.file).write_all(lines.as_bytes());
    }
}

fn directory() -> Option<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|it| !it.is_empty())
            .map(PathBuf::from)
    };
    let state =
        || variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    variable("KBUNDLE_LOG_DIR").or_else(|| Some(state()?.join("kbundle/logs")))
}

/// The directory may be the user's own choice, so only names that [`RunLog::start`] gives are touched.
fn remove_oldest(directory: &Path, command: &str) {
    let is_ours = |name: &String| {
        let time = name
            .strip_prefix(command)
            .and_then(|it| it.strip_prefix('-')?.strip_suffix("Z.log"));
        time.is_some_and(|it| {
            it.len() == "2026-12-26T120000.000000".len()
                && it.chars().all(|c| c.is_ascii_digit() || "-T.".contains(c))
        })
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(is_ours)
        .collect();
    names.sort();
    for name in names.iter().rev().skip(KEPT) {
        // Another run may have been quicker.
        let _ = fs::remove_file(directory.join(name));
    }
}

/// An address with credentials is refused, but only after it has been logged.
fn without_credentials(argument: &str) -> String {
    match argument.contains(['@', '?']) {
        true => "[hidden]".to_owned(),
        false => argument.to_owned(),
    }
}
