//! Puts back what a reboot, cloud-init or a network restart takes away, and keeps the routes to other nodes' pods current.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use kbundle_protocol::{ApiName, Content, HostFile, Stored, SystemSettings, paths};

use crate::{
    host::{command, facts, files, hosts_file},
    kube::{
        detour, etcd_guard,
        node_watch::{self, Nodes},
        probe,
    },
    net,
};

const INTERVAL: Duration = Duration::from_secs(5);
const BRIDGE_FILTER: &str = "br_netfilter";

struct Wanted {
    system: SystemSettings,
    api_name: Option<ApiName>,
    /// The files that are damaged. What they govern is left as it is, until `apply` writes them again.
    damaged: Vec<&'static str>,
}

/// Notes a damaged file, and takes it for absent.
fn read<T: Stored>(path: &'static str, damaged: &mut Vec<&'static str>) -> Result<Option<T>> {
    match files::read_versioned(Path::new(path)) {
        Err(error) if files::is_damage(&error) => {
            damaged.push(path);
            Ok(None)
        }
        result => result,
    }
}

impl Wanted {
    fn read() -> Result<Self> {
        let mut damaged = Vec::new();
        let mut system: SystemSettings =
            read(paths::SYSTEM_SETTINGS, &mut damaged)?.unwrap_or_default();
        system.network.pod_routes = read(paths::POD_ROUTES, &mut damaged)?.unwrap_or_default();
        let sources: Option<BTreeSet<_>> = read(paths::POD_SOURCES, &mut damaged)?;
        let nodes: BTreeSet<_> = read(paths::NODE_ADDRESSES, &mut damaged)?.unwrap_or_default();
        system.network.pod_sources = sources.map(|it| it.union(&nodes).copied().collect());
        Ok(Self {
            system,
            api_name: read(paths::API_NAME, &mut damaged)?,
            damaged,
        })
    }

    /// Writes the files that `apply` would write for these Nodes, so that they also hold through a reboot.
    fn learn(&mut self, nodes: &Nodes) -> Result<()> {
        let ranges = &self.system.network.masquerade;
        // Without the cluster's ranges, every route would be dropped.
        if ranges.is_empty() || !Path::new(paths::POD_SOURCES).exists() {
            return Ok(());
        }
        for HostFile { path, content } in
            nodes
                .peers
                .files(&nodes.own_name, &net::addresses()?, ranges)
        {
            if let Content::Text { text, mode } = content
                && fs::read(&path).ok().as_deref() != Some(text.expose().as_bytes())
            {
                files::write(&path, text.expose().as_bytes(), mode)?;
                files::relabel([&*path])?;
            }
        }
        // Also without a write of its own: an `apply` may have written the same, and been cut off.
        *self = Self::read()?;
        Ok(())
    }

    fn knows_network(&self) -> bool {
        self.damaged.iter().all(|&path| path == paths::API_NAME)
    }

    fn knows_api_name(&self) -> bool {
        !self.damaged.contains(&paths::API_NAME)
    }

    /// The effective value counts, whatever the files in `sysctl.d` say.
    fn differing_sysctls(&self) -> impl Iterator<Item = (&String, &String)> {
        let differs = |(key, value): &(&String, &String)| {
            // One that this kernel lacks belongs to a module that the checks have reported on.
            fs::read_to_string(sysctl_path(key)).is_ok_and(|found| found.trim() != *value)
        };
        self.system.sysctls.iter().filter(differs)
    }

    /// What pods' resolver file should hold, unless it does.
    fn outdated_resolver(&self) -> Option<String> {
        let wanted = facts::resolver::for_pods(self.system.borrowed_name_servers.as_ref()?);
        (fs::read_to_string(paths::POD_RESOLVER).ok().as_ref() != Some(&wanted)).then_some(wanted)
    }

    /// Without it, a Service's answers between pods of one node are not translated back.
    fn bridge_filter_is_missing(&self) -> bool {
        self.system.modules.iter().any(|it| it == BRIDGE_FILTER)
            && !Path::new("/proc/sys/net/bridge").exists()
    }

    fn swap_is_unwanted(&self) -> bool {
        self.system.swap_off && facts::swap_is_on()
    }

    /// Tries everything, and returns what failed.
    fn restore(&self, network: &mut net::Upkeep) -> Vec<String> {
        let set = |(key, value): (&String, _)| {
            fs::write(sysctl_path(key), value).with_context(|| format!("setting {key}"))
        };
        let mut results = Vec::from_iter(
            self.bridge_filter_is_missing()
                .then(|| command::run("modprobe", &[BRIDGE_FILTER]).map(drop)),
        );
        // Turning forwarding on drops advertised routes, unless this was set first.
        let (first, rest): (Vec<_>, Vec<_>) = self
            .differing_sysctls()
            .partition(|(key, _)| key.ends_with(".accept_ra"));
        results.extend(first.into_iter().chain(rest).map(set));
        if self.swap_is_unwanted() {
            results.push(command::run("swapoff", &["--all"]).map(drop));
        }
        results.extend(
            self.knows_api_name()
                .then(|| hosts_file::ensure(self.api_name.as_ref())),
        );
        results.extend(
            self.knows_network()
                .then(|| network.ensure(&self.system.network)),
        );
        results.extend(
            self.damaged
                .iter()
                .map(|path| Err(anyhow!("{path} is damaged: run `kbundle apply`"))),
        );
        results.extend(
            self.outdated_resolver()
                .map(|text| files::write(paths::POD_RESOLVER.as_ref(), text.as_bytes(), 0o644)),
        );
        results.push(probe::sweep());
        results
            .into_iter()
            .filter_map(Result::err)
            .map(|error| format!("{error:#}"))
            .collect()
    }
}

pub fn sysctl_path(key: &str) -> PathBuf {
    // A slash in a key stands for a dot in an interface's name.
    let names = key.split('.').map(|name| name.replace('/', "."));
    names.fold(PathBuf::from("/proc/sys"), |path, name| path.join(name))
}

/// Held while the service's files or the kernel change, so that nobody sees the one without the other.
pub fn take_turn() -> Result<Option<File>> {
    let directory = files::if_present(File::open(paths::CONFIG))?;
    directory
        .iter()
        .try_for_each(File::lock)
        .context("waiting for the upkeep service")?;
    Ok(directory)
}

pub fn run() -> Result<()> {
    let mut wanted = Wanted::read()?;
    for module in &wanted.system.modules {
        if let Err(error) = command::run("modprobe", &[module]) {
            eprintln!("{error:#}");
        }
    }
    thread::spawn(|| etcd_guard::watch());
    let (sender, news) = mpsc::channel();
    thread::spawn(move || node_watch::run(&sender));
    let (mut reported, mut network) = (Vec::new(), net::Upkeep::default());
    let mut pass = |nodes: Option<&Nodes>| {
        let _turn = take_turn()?;
        let unlearnt = nodes.and_then(|nodes| wanted.learn(nodes).err());
        let mut problems = wanted.restore(&mut network);
        problems.extend(unlearnt.map(|error| format!("{error:#}")));
        problems
            .iter()
            .filter(|&problem| !reported.contains(problem))
            .for_each(|problem| eprintln!("{problem}"));
        reported = problems;
        anyhow::Ok(())
    };
    // A problem does not hold up the boot: an interface may be late, and the next pass tries again.
    pass(None)?;
    net::notify_ready()?;
    let mut nodes = None;
    loop {
        match news.recv_timeout(INTERVAL) {
            Ok(first) => nodes = news.try_iter().last().unwrap_or(first),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => bail!("the watch on the Nodes has died"),
        }
        pass(nodes.as_ref())?;
        if let Err(error) = detour::end_abandoned() {
            eprintln!("{error:#}");
        }
    }
}

pub fn differences() -> Result<Vec<String>> {
    let _turn = take_turn()?;
    let wanted = Wanted::read()?;
    let mut found = match wanted.knows_network() {
        true => net::differences(&wanted.system.network)?,
        false => Vec::new(),
    };
    found.extend(
        wanted
            .differing_sysctls()
            .map(|(key, value)| format!("{key} = {value}")),
    );
    if wanted.bridge_filter_is_missing() {
        found.push(format!("the module {BRIDGE_FILTER}"));
    }
    if wanted.swap_is_unwanted() {
        found.push("swap off".to_owned());
    }
    if wanted.outdated_resolver().is_some() {
        found.push("pods' name servers".to_owned());
    }
    if wanted.knows_api_name() && !hosts_file::holds(wanted.api_name.as_ref())? {
        found.push("the API's name in /etc/hosts".to_owned());
    }
    Ok(found)
}
