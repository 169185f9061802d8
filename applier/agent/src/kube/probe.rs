//! The host's side of the probe: finds its pod, and uses the network from inside it.
//!
//! The pod runs only the pause program. A thread that has entered its network namespace does the rest.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use kbundle_protocol::{PROBE_PORT, PROBE_PREFIX, PROBE_VARIABLE, paths};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, rdata::RData};

use crate::{
    host::{facts, files, process::Process},
    net::{self, reach},
};

/// For one try. The operator repeats it.
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// The probes that are under way, by their pods' names.
#[derive(Default)]
pub struct Probes(Mutex<BTreeMap<String, Probe>>);

#[derive(Default)]
struct Probe {
    /// Locked, which shows that this agent lives.
    manifest: Option<File>,
    pod: Option<Arc<Pod>>,
    listeners: Vec<TcpListener>,
}

struct Pod {
    network: File,
    name_servers: Vec<IpAddr>,
}

impl Probes {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Probe>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start_static(&self, name: &str, manifest: &str) -> Result<()> {
        let path = paths::manifest(name);
        let write = || {
            // Its name starts with a dot, which hides it from the kubelet until it is whole and locked.
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            file.write_all(manifest.as_bytes())?;
            file.as_file().lock()?;
            anyhow::Ok(file.persist(&path)?)
        };
        let file = write().with_context(|| format!("writing {}", path.display()))?;
        self.lock().entry(name.to_owned()).or_default().manifest = Some(file);
        Ok(())
    }

    pub fn find(&self, name: &str) -> Result<Option<Vec<IpAddr>>> {
        let Some(pod) = Pod::find(name) else {
            return Ok(None);
        };
        let mut probes = self.lock();
        let probe = probes.entry(name.to_owned()).or_default();
        probe.listeners.clear();
        let (addresses, listeners) = pod.enter(|| {
            let mut all = net::addresses()?;
            all.retain(|it| it.interface != "lo");
            let addresses = Vec::from_iter(all.iter().map(|it| it.address.addr()));
            let sockets = Vec::from_iter(addresses.iter().map(|&ip| (ip, PROBE_PORT).into()));
            Ok((addresses, reach::listen(&sockets).collect()))
        })?;
        (probe.pod, probe.listeners) = (Some(Arc::new(pod)), listeners);
        Ok(Some(addresses))
    }

    fn pod(&self, name: &str) -> Result<Arc<Pod>> {
        let pod = self.lock().get(name).and_then(|probe| probe.pod.clone());
        pod.context("the probe's pod has not been found")
    }

    pub fn connect(&self, name: &str, targets: &[SocketAddr]) -> Result<Result<(), String>> {
        self.pod(name)?.enter(|| {
            Ok(first_success(targets, |target| {
                Ok(TcpStream::connect_timeout(target, TIME_LIMIT).map(drop)?)
            }))
        })
    }

    pub fn resolve(
        &self,
        name: &str,
        host: &str,
        ipv6: bool,
    ) -> Result<Result<Vec<IpAddr>, String>> {
        let pod = self.pod(name)?;
        if pod.name_servers.is_empty() {
            return Ok(Err("the pod was given no name server".to_owned()));
        }
        pod.enter(|| {
            Ok(first_success(&pod.name_servers, |&server| {
                ask(server, host, ipv6)
            }))
        })
    }

    pub fn end(&self, name: &str) -> Result<()> {
        match self.lock().remove(name).and_then(|probe| probe.manifest) {
            Some(_locked) => files::remove(&paths::manifest(name)),
            None => Ok(()),
        }
    }
}

impl Pod {
    fn find(name: &str) -> Option<Self> {
        let variable = format!("{PROBE_VARIABLE}={name}");
        // Reading another's environment can block, so only containers are asked.
        let is_it = |process: &Process| {
            process
                .cgroups()
                .iter()
                .any(|it| it.pathname.contains("kubepods"))
                && process.words("environ").contains(&variable)
        };
        let process = Process::all().find(is_it)?;
        let resolver = fs::read_to_string(process.path("root/etc/resolv.conf")).ok()?;
        Some(Self {
            network: File::open(process.path("ns/net")).ok()?,
            name_servers: facts::servers(&resolver),
        })
    }

    fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || {
            move_into_link_name_space(self.network.as_fd(), Some(LinkNameSpaceType::Network))
                .context("entering the pod's network")?;
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .map_err(|_| anyhow!("the probe's thread died"))?
    }
}

/// The first attempt that succeeds, or each target's error.
fn first_success<T: std::fmt::Display, U>(
    targets: &[T],
    attempt: impl Fn(&T) -> Result<U>,
) -> Result<U, String> {
    let mut failures = Vec::new();
    for target in targets {
        match attempt(target) {
            Ok(value) => return Ok(value),
            Err(error) => failures.push(format!("{target}: {error:#}")),
        }
    }
    Err(failures.join("; "))
}

fn ask(server: IpAddr, host: &str, ipv6: bool) -> Result<Vec<IpAddr>> {
    let mut query = Packet::new_query(1);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let kind = if ipv6 { TYPE::AAAA } else { TYPE::A };
    query.questions.push(Question::new(
        Name::new(host)?,
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let any: IpAddr = match server {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    socket.connect((server, 53))?;
    socket.send(&query.build_bytes_vec()?)?;
    let mut bytes = [0; 1500];
    let length = socket
        .recv(&mut bytes)
        .map_err(|error| match error.kind() {
            std::io::ErrorKind::WouldBlock => anyhow!("no answer"),
            _ => error.into(),
        })?;
    let reply = Packet::parse(&bytes[..length])?;
    ensure!(
        reply.rcode() == RCODE::NoError,
        "it answered {:?}",
        reply.rcode()
    );
    let addresses = reply
        .answers
        .iter()
        .filter_map(|answer| match &answer.rdata {
            RData::A(record) => Some(IpAddr::from(Ipv4Addr::from(record.address))),
            RData::AAAA(record) => Some(Ipv6Addr::from(record.address).into()),
            _ => None,
        });
    Ok(addresses.collect())
}

/// Removes the static pods of probes whose agent has ended.
pub fn sweep() -> Result<()> {
    let is_left = |path: &PathBuf| {
        files::name_of(path).starts_with(PROBE_PREFIX)
            && File::open(path).is_ok_and(|file| file.try_lock().is_ok())
    };
    let manifests = files::entries(&Path::new(paths::KUBERNETES).join("manifests"));
    manifests
        .into_iter()
        .filter(is_left)
        .try_for_each(|path| files::remove(&path))
}

/// Runtimes take the first by name.
pub fn first_cni_config(directory: &Path) -> Option<PathBuf> {
    let is_config = |path: &PathBuf| {
        path.extension()
            .is_some_and(|ending| ["conf", "conflist", "json"].iter().any(|it| ending == *it))
    };
    files::entries(directory).into_iter().find(is_config)
}
