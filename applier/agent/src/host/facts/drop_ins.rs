//! What the site's settings for systemd do to the kubelet and containerd.

use std::path::{Path, PathBuf};

use kbundle_protocol::DropIn;

use super::reading::text;
use crate::host::{command, files, systemd};

/// A drop-in hides those of its name in the later ones.
const UNITS: [&str; 5] = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"];

pub fn find() -> Vec<DropIn> {
    let mut found = Vec::new();
    for unit in ["kubelet", "containerd"] {
        let mut seen = Vec::new();
        for root in UNITS {
            for path in files::entries(format!("{root}/systemd/system/{unit}.service.d").as_ref()) {
                let name = files::name_of(&path).to_owned();
                if name.ends_with(".conf") && !seen.contains(&name) {
                    let content = text(&path);
                    found.push(describe(path, &content));
                    seen.push(name);
                }
            }
        }
    }
    found
}

/// The `NO_PROXY` beside a proxy in `DefaultEnvironment`.
pub fn default_proxy() -> Option<String> {
    let mut found = DropIn::default();
    let variables = command::run("systemctl", &["show-environment"]).ok()?;
    variables
        .lines()
        .for_each(|it| note_variable(&mut found, it));
    found.sets_proxy.then(|| found.no_proxy.unwrap_or_default())
}

pub fn describe(path: PathBuf, content: &str) -> DropIn {
    let mut found = DropIn {
        path,
        ..DropIn::default()
    };
    let content = content.replace("\\\n", " ");
    for (key, value) in content.lines().filter_map(|line| line.split_once('=')) {
        let words = shlex::split(value).unwrap_or_default();
        let first = words.first().map_or("", String::as_str);
        // A leading `-` makes it optional.
        let is_absent = first.starts_with('/') && !Path::new(first).exists();
        match key.trim() {
            "ExecStart" => found.program = Some(first.to_owned()),
            "ExecStartPre" | "ExecStartPost" | "EnvironmentFile" if is_absent => {
                found.missing = Some(first.to_owned());
            }
            "Requires" | "BindsTo" | "Requisite" => {
                let is_unknown = |unit: &String| {
                    unit != "containerd.service" && systemd::state(unit).is_ok_and(|it| !it.exists)
                };
                found.missing = words.into_iter().find(is_unknown).or(found.missing);
            }
            "Environment" => words.iter().for_each(|it| note_variable(&mut found, it)),
            "EnvironmentFile" => {
                let file = text(first.trim_start_matches('-'));
                file.lines().for_each(|it| note_variable(&mut found, it));
            }
            _ => {}
        }
    }
    found
}

/// The proxy's own address may hold a password, so it stays on the host.
fn note_variable(found: &mut DropIn, assignment: &str) {
    match assignment.split_once('=') {
        Some(("HTTPS_PROXY" | "https_proxy", proxy)) => found.sets_proxy = !proxy.is_empty(),
        Some(("NO_PROXY" | "no_proxy", list)) => {
            found.no_proxy = Some(list.trim_matches(['$', '"', '\'']).to_owned());
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_drop_in_is_read_for_its_effects() {
        let describe = |content| super::describe("site.conf".into(), content);
        let old = describe(
            "[Service]\nExecStart=\nExecStart = /usr/bin/kubelet \\\n  --v=2\nExecStartPre=/gone/prepare now\n\
             Environment=\"HTTPS_PROXY=http://proxy\" \"NO_PROXY=a,b\"\n",
        );
        assert_eq!(old.program.unwrap(), "/usr/bin/kubelet");
        assert_eq!(old.missing.unwrap(), "/gone/prepare");
        assert!(old.sets_proxy && old.no_proxy.unwrap() == "a,b");
        let harmless = describe(
            "#ExecStart=/a\nExecStartPre=-/gone\nEnvironmentFile=-/gone\nExecStartPre=/bin/sh -c true",
        );
        assert_eq!((harmless.program, harmless.missing), (None, None));
    }
}
