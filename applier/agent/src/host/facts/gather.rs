//! Gathers the facts that every command starts from.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kbundle_protocol::{
    Directory, Facts, Gather, InterfaceAddress, OtherContainerd, Receipt, Secret, SystemSettings,
    paths,
};
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::{
    data, kernel,
    kubernetes::kubernetes_files,
    leftovers,
    reading::{command_line, flag, text},
    resolver,
};
use crate::{
    host::{
        command, files, process,
        systemd::{self, UnitState},
    },
    kube::renewal,
    maintenance, net,
    state::receipt,
    store::Store,
    trees::tree,
};

fn distribution() -> String {
    let release = text("/etc/os-release") + &text("/usr/lib/os-release");
    let value = |key| {
        release
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .unwrap_or_default()
            .trim_matches(['"', '\''])
    };
    format!("{}:{}", value("ID="), value("VERSION_ID=")).to_ascii_lowercase()
}

pub fn gather(store: &Store, asked: Gather) -> Result<Facts> {
    let receipt = receipt::read()?;
    let has_systemd = Path::new("/run/systemd/system").exists();
    let units: Vec<_> = asked
        .units
        .iter()
        .filter(|_| has_systemd)
        .map(String::as_str)
        .collect();
    let states = systemd::states(&units)?;
    let units_that = |is: fn(&UnitState) -> bool| {
        let found = units.iter().zip(&states).filter(|(_, state)| is(state));
        tree(found.map(|(&unit, _)| unit.to_owned()))
    };
    let addresses = net::addresses()?;
    let mtu = |own: &InterfaceAddress| {
        Some((
            own.interface.clone(),
            text(format!("/sys/class/net/{}/mtu", own.interface))
                .trim()
                .parse()
                .ok()?,
        ))
    };
    let kubernetes = kubernetes_files()?;
    let system = files::read_unless_damaged::<SystemSettings>(paths::SYSTEM_SETTINGS.as_ref())?;
    let other_containerd = match has_systemd {
        true => other_containerd(&receipt)?,
        false => None,
    };
    Ok(Facts {
        hostname: rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned(),
        machine_id: text("/etc/machine-id").trim().to_owned(),
        distribution: distribution(),
        cpus: rustix::thread::sched_getaffinity(None)?.count() as usize,
        memory_bytes: memory_bytes(),
        mtus: tree(addresses.iter().filter_map(mtu)),
        addresses,
        outbound: outbound(),
        listening_ports: process::listening_ports()?,
        resolver: resolver::find(&kubernetes.kubelet_command),
        commands: tree(
            asked
                .commands
                .into_iter()
                .filter(|name| command::find(name).is_some()),
        ),
        active_units: units_that(|it| it.active),
        stopped_units: units_that(|it| it.stopped),
        failing_units: units_that(|it| it.failing),
        directories: asked
            .directories
            .into_iter()
            .map(directory)
            .collect::<Result<_>>()?,
        kernel: kernel::describe(asked.modules),
        systemd: has_systemd,
        leftovers: leftovers::find()?,
        registry_hosts: registry_hosts(&receipt, other_containerd.as_ref()),
        other_containerd,
        etcd: kubernetes.components.get("etcd").map(data::etcd),
        kubernetes,
        bundles: store.bundles(),
        node_ips: system.map(|it| it.network.node_ips).unwrap_or_default(),
        floating_ip: maintenance::floating_ip(),
        renewal_is_due: renewal::is_due(),
        renewal: renewal::pending()?,
        data_directories: data::directories(&receipt),
        input_log: data::input_log().map(directory).transpose()?,
        receipt,
    })
}

/// Connecting a datagram socket only looks up a route: nothing is sent to these documentation addresses.
fn outbound() -> Option<IpAddr> {
    [("0.0.0.0:0", "192.0.2.1:9"), ("[::]:0", "[2001:db8::1]:9")]
        .into_iter()
        .find_map(|(any, far)| {
            let socket = UdpSocket::bind(any.parse::<SocketAddr>().ok()?).ok()?;
            socket.connect(far.parse::<SocketAddr>().ok()?).ok()?;
            Some(socket.local_addr().ok()?.ip())
        })
}

/// As kubeadm counts it.
fn memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

pub fn directory(path: PathBuf) -> Result<Directory> {
    let existing = path
        .ancestors()
        .find_map(|path| path.canonicalize().ok())
        .unwrap_or_else(|| "/".into());
    let space = statvfs(&existing).with_context(|| format!("examining {}", existing.display()))?;
    let root_only = |path: &Path| {
        path.metadata()
            .is_ok_and(|found| found.uid() == 0 && found.mode() & 0o002 == 0)
    };
    Ok(Directory {
        device: existing.metadata()?.dev(),
        free_bytes: space.f_bavail.saturating_mul(space.f_frsize),
        total_bytes: space.f_blocks.saturating_mul(space.f_frsize),
        read_only: space.f_flag.contains(StatVfsMountFlags::RDONLY),
        noexec: space.f_flag.contains(StatVfsMountFlags::NOEXEC),
        root_only: existing.ancestors().all(root_only),
        has_etcd_member: path.join("member").exists(),
        has_content: files::entries(&path)
            .iter()
            .any(|entry| !entry.ends_with("lost+found")),
        path,
    })
}

fn other_containerd(receipt: &Receipt) -> Result<Option<OtherContainerd>> {
    if receipt
        .paths
        .contains_key(Path::new(paths::CONTAINERD_CONFIG))
    {
        return Ok(None);
    }
    let state = systemd::state("containerd.service")?;
    if !state.exists {
        return Ok(None);
    }
    let ask = |arguments: &[&str]| command::run("containerd", arguments).unwrap_or_default();
    let command = command_line("containerd");
    let file = flag(&command, &["config", "c"]).unwrap_or(paths::CONTAINERD_CONFIG);
    // Warnings about old settings come interleaved with the configuration.
    let config = match file {
        paths::CONTAINERD_CONFIG => ask(&["config", "dump"]),
        _ => ask(&["--config", file, "config", "dump"]),
    };
    let config = config
        .lines()
        .filter(|line| !line.starts_with("time=") && !line.starts_with("WARN"));
    Ok(Some(OtherContainerd {
        running: state.active,
        address: flag(&command, &["address", "a"]).map(PathBuf::from),
        root: flag(&command, &["root"]).map(PathBuf::from),
        entangled: command.len() > 1 || systemd::state("docker.service")?.exists,
        version: ask(&["--version"]),
        file: (
            Path::new(file).canonicalize().unwrap_or(file.into()),
            text(file).into(),
        ),
        config: config.collect::<Vec<_>>().join("\n").into(),
    }))
}

/// Looks in the usual place, and in any that containerd's configuration names.
fn registry_hosts(
    receipt: &Receipt,
    other: Option<&OtherContainerd>,
) -> BTreeMap<PathBuf, Option<Secret>> {
    let lines = other.into_iter().flat_map(|it| it.config.expose().lines());
    let named = lines
        .filter_map(|line| line.trim().strip_prefix("config_path = "))
        .flat_map(|list| list.trim_matches(['"', '\'']).split(':'));
    let roots = named
        .filter(|it| it.starts_with('/'))
        .chain([paths::REGISTRY_HOSTS]);
    let mut found = BTreeMap::new();
    for directory in roots.flat_map(|root| files::entries(root.as_ref())) {
        let file = directory.join("hosts.toml");
        if directory.is_dir() && !receipt.paths.contains_key(&file) {
            let text = std::fs::read_to_string(file)
                .ok()
                .or_else(|| files::entries(&directory).is_empty().then(String::new));
            found.insert(directory, text.map(Secret::from));
        }
    }
    found
}
