//! Where the host's data lies, going by the files that put it there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use kbundle_protocol::{DataDirectories, EtcdData, Receipt, StaticPod, host_path, paths};

use super::reading::text;
use crate::host::{files, process::Process, unit_file::command};

pub fn directories(receipt: &Receipt) -> DataDirectories {
    let own = |path: &str| {
        receipt
            .paths
            .contains_key(Path::new(path))
            .then(|| text(path))
    };
    let kubelet = |unit: String| {
        command(&unit)
            .iter()
            .find_map(|word| Some(word.strip_prefix("--root-dir=")?.into()))
    };
    DataDirectories {
        containerd: own(paths::CONTAINERD_CONFIG).and_then(|config| containerd_root(&config)),
        kubelet: own(paths::KUBELET_UNIT).and_then(kubelet),
        store: own(paths::IMAGES_UNIT).and_then(|unit| Some(command(&unit).get(2)?.into())),
    }
}

fn containerd_root(config: &str) -> Option<PathBuf> {
    let mut top = config.lines().take_while(|line| !line.starts_with('['));
    let value = top.find_map(|line| line.strip_prefix("root = "))?;
    match value.strip_prefix('\'') {
        Some(literal) => Some(literal.strip_suffix('\'')?.into()),
        None => serde_json::from_str(value).ok(),
    }
}

pub fn etcd(pod: &StaticPod) -> EtcdData {
    let directory = pod
        .flag("data-dir")
        .and_then(|inside| host_path(&pod.mounts, inside.as_ref()));
    let size = |path: PathBuf| path.metadata().ok().map(|found| found.len());
    let files = directory
        .iter()
        .flat_map(|it| ["member/snap", "member/wal"].map(|part| files::entries(&it.join(part))));
    EtcdData {
        database_bytes: directory
            .as_ref()
            .and_then(|it| size(it.join(paths::ETCD_DATABASE))),
        total_bytes: files.flatten().filter_map(size).sum(),
        directory,
    }
}

/// The directory of sudo's I/O log, if a process above the agent writes one.
pub fn input_log() -> Option<PathBuf> {
    let ancestors = std::iter::successors(Some(Process::own()), |it| it.parent());
    let open = ancestors
        .take_while(|it| !it.0.is_init())
        .flat_map(|it| files::entries(&it.path("fd")));
    let is_log = |file: &PathBuf| file.ends_with("stdin") && file.with_file_name("timing").exists();
    let log = open
        .filter_map(|link| fs::read_link(link).ok())
        .find(is_log)?;
    Some(log.parent()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_input_log_is_found_by_its_timing_file() {
        let log = tempfile::tempdir().unwrap();
        let directory = Some(log.path().canonicalize().unwrap());
        let _input = fs::File::create(log.path().join("stdin")).unwrap();
        assert_ne!(input_log(), directory);
        fs::write(log.path().join("timing"), "").unwrap();
        assert_eq!(input_log(), directory);
    }

    #[test]
    fn awkward_paths_are_read_back() {
        let unit = r#"ExecStart=/bin/kubelet $ARGS "--root-dir=/my \"100%%\" $$data" --v=2"#;
        assert_eq!(command(unit)[2], r#"--root-dir=/my "100%" $data"#);
        let root = |line: &str| containerd_root(&format!("{line}\n[plugins]\nroot = '/other'"));
        assert_eq!(root(r#"root = "/it's""#), Some("/it's".into()));
        assert_eq!(root(r#"root = '/a"b'"#), Some("/a\"b".into()));
        assert_eq!(root("version = 2"), None);
    }
}
