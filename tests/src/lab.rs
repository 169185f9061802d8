//! A lab: the operator's side of the air gap, and the hosts booted in it.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    net::Ipv4Addr,
    panic::{self, AssertUnwindSafe},
    path::PathBuf,
    process::Command,
    sync::{Mutex, PoisonError},
    thread,
};

use crate::{
    Host, Inventory, Output, Run, cache, confine,
    host::generate_key,
    kbundle_bin, network,
    site::{self, Site},
};

/// kubeadm's Corefile is too new for the lab's CoreDNS, and forwards to name servers that hosts lack.
pub(crate) const COREFILE: &str = include_str!("../fixtures/Corefile");

/// Only one exists on a machine at a time. Dropping it removes all that it made.
pub struct Lab {
    pub(crate) site: Site,
    hosts: Mutex<Vec<Host>>,
    _lock: File,
}

impl Lab {
    pub const OPERATOR_IP: Ipv4Addr = network::OPERATOR_IP;

    #[expect(
        clippy::new_without_default,
        reason = "it waits for a lock and changes the machine"
    )]
    pub fn new() -> Self {
        cache::piece(&["rootfs"]);
        let lock = site::lock();
        let lab = Self {
            site: Site::create(),
            hosts: Mutex::default(),
            _lock: lock,
        };
        lab.write("Corefile", COREFILE);
        lab.write("known_hosts", "");
        generate_key(&lab.path("id_ed25519"));
        lab
    }

    /// Makes the hosts' root file system and the standard artifacts, side by side, ahead of their first use.
    pub fn prepare() {
        thread::scope(|scope| {
            scope.spawn(|| cache::piece(&["rootfs"]));
            crate::Upstream::start();
        });
    }

    /// Removes a lab that was kept or killed, once no other is running.
    pub fn clean() {
        cache::require_root();
        let _lock = site::lock();
        if let Some(site) = Site::recorded() {
            site.remove();
        }
    }

    /// Boots a blank host, and adds its key to `known_hosts`.
    pub fn boot(&self, name: &str) -> Host {
        let [host] = self.boot_all([name]);
        host
    }

    /// Boots several at once. Addresses count up from 10.77.0.11.
    pub fn boot_all<const N: usize>(&self, names: [&str; N]) -> [Host; N] {
        let hosts = names.map(|name| self.install(name));
        thread::scope(|scope| {
            for host in &hosts {
                scope.spawn(|| host.power_on());
            }
        });
        hosts
    }

    /// Destroys a host, and boots a blank one of the same name and address, with another host key.
    pub fn reinstall(&self, host: &Host) {
        if host.is_on() {
            host.power_off();
        }
        fs::remove_dir_all(host.directory()).unwrap();
        let known = fs::read_to_string(self.path("known_hosts")).unwrap();
        let others = known
            .lines()
            .filter(|line| !line.starts_with(&format!("{} ", host.ip)));
        self.write(
            "known_hosts",
            others.map(|line| format!("{line}\n")).collect::<String>(),
        );
        self.install_at(&host.name, host.ip).power_on();
    }

    /// A path in the operator's directory, which holds `id_ed25519`, `known_hosts` and `Corefile`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home().join(name)
    }

    /// Writes a file into the operator's directory.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// An inventory without hosts, to be written to `hosts.toml` in the operator's directory.
    pub fn inventory(&self) -> Inventory {
        Inventory::new(self.path("hosts.toml"))
    }

    /// A command that runs `program` as the operator: in that directory and network, with a clean environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = confine::command("nsenter", &self.site.operator_cgroup().0);
        command
            .arg(network::enter_operator())
            .arg(program)
            .current_dir(self.home());
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", self.home());
        command
    }

    /// Runs the kbundle under test as the operator.
    #[track_caller]
    pub fn kbundle(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Output {
        self.kbundle_command(arguments).run()
    }

    /// The same command, to be changed or started in the background.
    pub fn kbundle_command(
        &self,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Command {
        let mut command = self.command(kbundle_bin());
        command.args(arguments);
        command
    }

    fn home(&self) -> PathBuf {
        self.site.operator_directory()
    }

    pub(crate) fn install(&self, name: &str) -> Host {
        let mut hosts = self.hosts.lock().unwrap();
        let host = self.install_at(name, network::host_ip(hosts.len()));
        hosts.push(host.clone());
        host
    }

    fn install_at(&self, name: &str, ip: Ipv4Addr) -> Host {
        let operator_key = fs::read_to_string(self.path("id_ed25519.pub")).unwrap();
        let host = Host::install(&self.site, name, ip, &operator_key);
        let mut known_hosts = File::options()
            .append(true)
            .open(self.path("known_hosts"))
            .unwrap();
        write!(known_hosts, "{} {}", host.ip, host.public_key()).unwrap();
        host
    }

    fn print_diagnostics(&self) {
        let hosts = self.hosts.lock().unwrap_or_else(PoisonError::into_inner);
        for host in hosts.iter().filter(|host| host.is_on()) {
            eprintln!("===== {} ({})\n{}", host.name, host.ip, host.diagnostics());
        }
    }

    fn end(&self) {
        if env::var_os("KBUNDLE_LAB_KEEP").is_some_and(|value| !value.is_empty()) {
            eprintln!("The lab is still up: see `tests/lab enter HOST` and `tests/lab clean`");
        } else {
            self.site.remove();
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            // A second panic that left this function would abort every remaining test.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| self.print_diagnostics()));
            let _ = panic::catch_unwind(AssertUnwindSafe(|| self.end()));
        } else {
            self.end();
        }
    }
}
