//! Keeps the kubelet from starting an empty etcd on a host that has joined.
//!
//! The kubelet's unit makes the same test as it starts. This covers data that goes while the kubelet runs.

use std::{path::Path, thread, time::Duration};

use kbundle_protocol::paths;

use crate::host::{command, files};

/// Less than the kubelet takes to start a container again.
const INTERVAL: Duration = Duration::from_millis(250);

pub fn watch() -> ! {
    let (link, mut was_lost) = (Path::new(paths::ETCD_GUARD), false);
    loop {
        let is_lost = files::occupied(link) && !link.exists();
        if is_lost && !was_lost {
            eprintln!("etcd's data is gone, so the kubelet is held back until it returns");
            if let Err(error) = command::run(
                "systemctl",
                &["try-restart", "--no-block", "kubelet.service"],
            ) {
                eprintln!("{error:#}");
            }
        }
        was_lost = is_lost;
        thread::sleep(INTERVAL);
    }
}
