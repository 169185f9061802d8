//! Runs an etcd alone on a copy of this member's data, for a member that cannot start without its peers.
//!
//! The database file alone would lack what only the log has.

use std::{
    fs::DirBuilder,
    net::{IpAddr, SocketAddr, TcpListener},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use kbundle_protocol::{Containerd, StaticPod, paths};

use crate::{
    host::{command, facts, files, logs, systemd},
    kube::{etcd::Etcd, etcd_image},
    reset::node,
    store::Store,
};

const UNIT: &str = "kbundle-etcd-copy.service";
const PATIENCE: Duration = Duration::from_secs(10 * 60);

/// It ends, and its data goes, when this is dropped.
pub struct Copy {
    pub address: SocketAddr,
    directory: PathBuf,
}

impl Drop for Copy {
    fn drop(&mut self) {
        // The next copy clears what stays.
        clear(&self.directory).ok();
    }
}

fn clear(directory: &Path) -> Result<()> {
    node::stop(UNIT)?;
    files::remove(directory)
}

pub fn start(
    store: &Store,
    containerd: &Containerd,
    pod: &StaticPod,
    loopback: IpAddr,
) -> Result<Copy> {
    let data = facts::etcd_directory().filter(|it| it.join(paths::ETCD_DATABASE).exists());
    let data = data.context("it has no etcd data")?;
    let loopback = Some(loopback)
        .filter(IpAddr::is_loopback)
        .unwrap_or([127, 0, 0, 1].into());
    let copy = Copy {
        address: TcpListener::bind((loopback, 0))?.local_addr()?,
        directory: store.root().join("etcd-copy"),
    };
    clear(&copy.directory)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&copy.directory)?;
    node::copy_into(&data.join("member"), &copy.directory)?;

    let mounts = [
        (&*copy.directory, "/data", "rw"),
        (Path::new("/etc/kubernetes/pki/etcd"), "/pki", "ro"),
    ];
    let mut words = etcd_image::ctr_run(
        containerd,
        &["--net-host", "--cwd=/data"],
        &mounts,
        &pod.image,
    );
    let (name, url) = (
        format!("kbundle-etcd-copy-{}", copy.address.port()),
        format!("https://{}", copy.address),
    );
    words.extend([
        name,
        "etcd".to_owned(),
        format!("--listen-client-urls={url}"),
        format!("--advertise-client-urls={url}"),
    ]);
    // Without a peer's certificate, no other member takes it for this one.
    let flags = "--force-new-cluster --data-dir=/data --listen-peer-urls=unix://peer:0 --quota-backend-bytes=-1 \
                 --client-cert-auth --trusted-ca-file=/pki/ca.crt";
    // A `readdress` that was cut off may have left one of the two pairs missing.
    let has_server = ["crt", "key"]
        .iter()
        .all(|ending| mounts[1].0.join("server").with_extension(ending).exists());
    let pair = if has_server { "server" } else { "peer" };
    words.extend([
        format!("--cert-file=/pki/{pair}.crt"),
        format!("--key-file=/pki/{pair}.key"),
    ]);
    // As a service, so that it also ends if the agent is killed.
    let mut service = command::new("systemd-run");
    service.args([
        "--collect",
        "--property=RuntimeMaxSec=1h",
        "--unit",
        UNIT,
        "--",
    ]);
    service
        .args(words.iter().map(|word| word.replace('$', "$$")))
        .args(flags.split(' '));
    command::attempt(service)?.checked("systemd-run")?;

    let (etcd, began) = (Etcd::at(copy.address)?, Instant::now());
    while let Err(error) = etcd.get("/") {
        if !systemd::state(UNIT)?.active {
            bail!(
                "etcd does not start on a copy of its data:\n{}",
                logs::journal(UNIT)?
            );
        }
        // rustls's words, for either end's certificate.
        let has_expired = format!("{error:#}").to_lowercase().contains("expired");
        ensure!(
            began.elapsed() < PATIENCE && !has_expired,
            "etcd does not serve a copy of its data: {error:#}"
        );
        thread::sleep(Duration::from_millis(250));
    }
    Ok(copy)
}
