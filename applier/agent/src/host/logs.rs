//! The last words of services and pods, for error messages.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use anyhow::Result;

use super::{command, files};

const POD_LINES: usize = 4;

pub fn journal(unit: &str) -> Result<String> {
    let arguments = [
        "--unit",
        unit,
        "--lines=12",
        "--output=cat",
        "--no-pager",
        "--quiet",
        "--boot",
    ];
    Ok(command::run("journalctl", &arguments)?
        .trim_end()
        .to_owned())
}

pub fn pods(prefixes: &[String]) -> String {
    let mut text = String::new();
    for pod in files::entries(Path::new("/var/log/pods")) {
        let directory = pod.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = directory.strip_prefix("kube-system_") else {
            continue;
        };
        if !prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            continue;
        }
        for container in files::entries(&pod) {
            let modified =
                |log: &std::path::PathBuf| log.metadata().and_then(|log| log.modified()).ok();
            let logs = files::entries(&container);

            let newest = logs.into_iter().max_by_key(modified);
            let name = container.file_name().unwrap_or_default().display();
            for line in newest.and_then(|log| tail(&log)).unwrap_or_default() {
                text += &format!("{name}: {line}\n");
            }
        }
    }
    text
}

fn tail(log: &Path) -> Option<Vec<String>> {
    let mut file = File::open(log).ok()?;
    let start = file.metadata().ok()?.len().saturating_sub(1 << 18);
    file.seek(SeekFrom::Start(start)).ok()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    // The runtime puts a time, the stream and a flag before each line.
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text
        .lines()
        .filter_map(|line| line.splitn(4, ' ').nth(3))
        .collect();
    let telling = |line: &&&str| {
        line.starts_with("Error")
            || (line.starts_with('F') && !line.starts_with("Flag"))
            || line.contains("\"fatal\"")
            || line.contains("command failed")
    };
    let fatal: Vec<_> = lines.iter().filter(telling).copied().collect();
    // One in its first life that has said nothing fatal is not the trouble.
    let lines = if fatal.is_empty() && !log.ends_with("0.log") {
        lines
    } else {
        fatal
    };
    Some(
        lines[lines.len().saturating_sub(POD_LINES)..]
            .iter()
            .map(|&line| line.to_owned())
            .collect(),
    )
}
