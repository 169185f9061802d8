//! Puts back what a reboot, cloud-init or a network restart takes away.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use kbundle_protocol::{ApiName, SystemSettings, paths};

use crate::{
    host::{command, facts, files, hosts_file},
    kube::{etcd_guard, probe},
    net,
};

const INTERVAL: Duration = Duration::from_secs(5);

struct Wanted {
    system: SystemSettings,
    api_name: Option<ApiName>,
}

impl Wanted {
    fn read() -> Result<Self> {
        let mut system: SystemSettings =
            files::read_versioned(Path::new(paths::SYSTEM_SETTINGS))?.unwrap_or_default();
        system.network.pod_routes =
            files::read_versioned(Path::new(paths::POD_ROUTES))?.unwrap_or_default();
        system.network.pod_sources =
            files::read_versioned::<BTreeSet<_>>(Path::new(paths::POD_SOURCES))?
                .map(Vec::from_iter);
        Ok(Self {
            system,
            api_name: files::read_versioned(Path::new(paths::API_NAME))?,
        })
    }

    /// The effective value counts, whatever the files in `sysctl.d` say.
    fn differing_sysctls(&self) -> impl Iterator<Item = (&String, &String)> {
        let differs = |(key, value): &(&String, &String)| {
            // One that this kernel lacks belongs to a module that the checks have reported on.
            fs::read_to_string(sysctl_path(key)).is_ok_and(|found| found.trim() != *value)
        };
        self.system.sysctls.iter().filter(differs)
    }

    fn swap_is_unwanted(&self) -> bool {
        self.system.swap_off && facts::swap_is_on()
    }

    /// Tries everything, and returns what failed.
    fn restore(&self) -> Vec<String> {
        let set = |(key, value): (&String, _)| {
            fs::write(sysctl_path(key), value).with_context(|| format!("setting {key}"))
        };
        let mut sysctls: Vec<_> = self.differing_sysctls().collect();
        // Turning forwarding on drops advertised routes, unless this was set first.
        sysctls.sort_by_key(|(key, _)| !key.ends_with(".accept_ra"));
        let mut results: Vec<_> = sysctls.into_iter().map(set).collect();
        if self.swap_is_unwanted() {
            results.push(command::run("swapoff", &["--all"]).map(drop));
        }
        results.push(hosts_file::ensure(self.api_name.as_ref()));
        results.push(net::ensure(&self.system.network));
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

pub fn run() -> Result<()> {
    let wanted = Wanted::read()?;
    for module in &wanted.system.modules {
        if let Err(error) = command::run("modprobe", &[module]) {
            eprintln!("{error:#}");
        }
    }
    thread::spawn(|| etcd_guard::watch());
    let mut reported = Vec::new();
    let mut pass = || {
        let problems = wanted.restore();
        problems
            .iter()
            .filter(|&problem| !reported.contains(problem))
            .for_each(|problem| eprintln!("{problem}"));
        reported = problems;
    };
    // A problem does not hold up the boot: an interface may be late, and the next pass tries again.
    pass();
    net::notify_ready()?;
    loop {
        thread::sleep(INTERVAL);
        pass();
    }
}

pub fn differences() -> Result<Vec<String>> {
    let wanted = match Wanted::read() {
        // The part that has this file differs, and writes it again.
        Err(error) if files::is_damage(&error) => return Ok(Vec::new()),
        wanted => wanted?,
    };
    let mut found = net::differences(&wanted.system.network)?;
    found.extend(
        wanted
            .differing_sysctls()
            .map(|(key, value)| format!("{key} = {value}")),
    );
    if wanted.swap_is_unwanted() {
        found.push("swap off".to_owned());
    }
    if !hosts_file::holds(wanted.api_name.as_ref())? {
        found.push("the API's name in /etc/hosts".to_owned());
    }
    Ok(found)
}
