//! Runs the programs in etcd's image, without a kubelet.

use std::path::Path;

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
