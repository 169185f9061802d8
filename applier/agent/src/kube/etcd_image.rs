//! Runs the programs in etcd's image, without a kubelet.

use std::{fs::File, io::BufReader, path::Path};

use kbundle_protocol::{Containerd, paths};

/// The start of a command line. The container's name and command follow it. Each mount is a source, a place and `ro` or `rw`.
pub fn ctr_run(
    containerd: &Containerd,
    flags: &[&str],
    mounts: &[(&Path, &str, &str)],
    image: &str,
) -> Vec<String> {
    let mut words = vec![
        format!("{}/bin/ctr", paths::CURRENT),
        format!("--address={}", containerd.socket.display()),
    ];
    words.extend(
        ["--namespace=k8s.io", "run", "--rm"]
            .iter()
            .chain(flags)
            .map(|&it| it.to_owned()),
    );
    words.extend(
        containerd
            .snapshotter
            .iter()
            .map(|name| format!("--snapshotter={name}")),
    );
    for (from, to, access) in mounts {
        // ctr reads this as CSV.
        let source = format!("src={}", from.display()).replace('"', "\"\"");
        words.push(format!(
            "--mount=type=bind,\"{source}\",dst={to},options=rbind:{access}"
        ));
    }
    words.push(image.to_owned());
    words
}

/// Whether a layer has a file of this name, in any directory. `None` if it cannot be read.
pub fn holds(layer: &Path, name: &str) -> Option<bool> {
    let mut archive = tar::Archive::new(BufReader::new(File::open(layer).ok()?));
    for entry in archive.entries().ok()? {
        if entry.ok()?.path().ok()?.ends_with(name) {
            return Some(true);
        }
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_program_is_found_by_its_whole_name() {
        let layer = tempfile::NamedTempFile::new().unwrap();
        let (mut archive, mut header) =
            (tar::Builder::new(layer.as_file()), tar::Header::new_gnu());
        header.set_size(0);
        archive
            .append_data(&mut header, "usr/local/bin/etcdctl", &[][..])
            .unwrap();
        archive.finish().unwrap();
        let holds = |name| super::holds(layer.path(), name);
        assert_eq!(
            ["etcdctl", "etcdutl", "etcd"].map(holds),
            [Some(true), Some(false), Some(false)]
        );
        assert_eq!(super::holds("/nowhere".as_ref(), "etcd"), None);
    }
}
