//! A worker without a default route, and three control planes named a, b and c.

use std::{
    env, fs,
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    os::unix::net::UnixDatagram,
    process::{Child, Command},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::{backend::Backend, namespace::Namespace};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The QEMU guest runs these tests again with `ipvs`, which most machines that run them lack.
pub fn on_ipvs() -> bool {
    env::var("KBUNDLE_TEST_BALANCER").is_ok_and(|balancer| balancer == "ipvs")
}

pub struct Site {
    pub worker: Namespace,
    control_planes: Namespace,
    pub node_ip: IpAddr,
    pub vip: SocketAddr,
    backends: Vec<Arc<Backend>>,
}

pub struct Keeper {
    process: Child,
    directory: TempDir,
}

pub struct Connection(TcpStream);

impl Site {
    pub fn ipv4() -> Self {
        Self::new("192.0.2.", 24, "198.51.100.1:6443")
    }

    pub fn ipv6() -> Self {
        Self::new("2001:db8:1::", 64, "[2001:db8:2::1]:6443")
    }

    fn new(prefix: &str, length: u8, vip: &str) -> Self {
        let ip = |host: u8| format!("{prefix}{host}").parse::<IpAddr>().unwrap();
        let [node, a, b, c] = [1, b'a', b'b', b'c'].map(|host| format!("{}/{length}", ip(host)));
        let (worker, control_planes) = (Namespace::new(), Namespace::new());
        worker.cable("eth0", &[&node], &control_planes, &[&a, &b, &c]);
        // A port unlike the VIP's shows that ports are translated too.
        let backends = control_planes.enter(|| {
            b"abc"
                .map(|name| Backend::start(name, (ip(name), 7443).into()))
                .into()
        });
        let site = Self {
            worker,
            control_planes,
            node_ip: ip(1),
            vip: vip.parse().unwrap(),
            backends,
        };
        for backend in &site.backends {
            site.worker
                .enter(|| TcpStream::connect_timeout(&backend.address, PATIENCE))
                .unwrap();
        }
        site
    }

    pub fn backend(&self, name: char) -> &Backend {
        &self.backends[name as usize - 'a' as usize]
    }

    /// Like a power cut: the backend says nothing, not even a reset.
    pub fn power_off(&self, name: char) {
        let ip = self.backend(name).address.ip();
        let family = if ip.is_ipv4() { "ip" } else { "ip6" };
        self.control_planes.shell(&format!(
            "nft 'table inet off {{ chain in {{ type filter hook input priority 0; {family} daddr {ip} meta l4proto tcp drop; }}; }}'"
        ));
    }

    pub fn power_on(&self) {
        self.control_planes.shell("nft flush ruleset");
    }

    fn care(&self, names: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kbundle-agent"));
        command.args([
            "care",
            "--vs",
            &self.vip.to_string(),
            "--ip",
            &self.node_ip.to_string(),
        ]);
        command.args(["--health-path", "/readyz"]);
        for name in names.chars() {
            command.args(["--rs", &self.backend(name).address.to_string()]);
        }
        // Where the kernel has IPVS, the keeper must choose it unasked.
        if !on_ipvs() {
            command.args(["--balancer", "nftables"]);
        }
        command
    }

    /// Runs the keeper with flags that make it exit.
    pub fn run(&self, names: &str, flags: &[&str]) {
        let output = self
            .worker
            .enter(|| self.care(names).args(flags).output().unwrap());
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    pub fn keep(&self, names: &str) -> Keeper {
        self.keep_with(names, &["--interval", "300ms", "--health-timeout", "2s"])
    }

    /// Starts the keeper and waits for its word to systemd.
    pub fn keep_with(&self, names: &str, flags: &[&str]) -> Keeper {
        let directory = TempDir::new().unwrap();
        let socket = directory.path().join("notify");
        let systemd = UnixDatagram::bind(&socket).unwrap();
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut command = self.care(names);
        command.args(flags).env("NOTIFY_SOCKET", socket);
        // A site's proxy must not carry probes. Nothing listens on this port of the worker's namespace.
        command.env("HTTPS_PROXY", "http://127.0.0.1:9");
        command.stderr(fs::File::create(directory.path().join("log")).unwrap());
        let keeper = Keeper {
            process: self.worker.enter(|| command.spawn().unwrap()),
            directory,
        };
        let mut message = [0; 64];
        let length = systemd
            .recv(&mut message)
            .expect("the keeper never became ready");
        assert_eq!(message[..length].trim_ascii(), b"READY=1");
        keeper
    }

    pub fn connect(&self, timeout: Duration) -> io::Result<Connection> {
        let stream = self
            .worker
            .enter(|| TcpStream::connect_timeout(&self.vip, timeout))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Connection(stream))
    }

    pub fn connection_to(&self, name: char) -> Connection {
        let mut connections = (0..6).map(|_| self.connect(PATIENCE).unwrap());
        connections
            .find(|connection| connection.ask().unwrap() == name)
            .expect("no connection reached that backend")
    }

    /// Who answers six new connections, sorted; `-` for the first that fails, which ends the count.
    pub fn answers(&self) -> String {
        let mut names = Vec::new();
        while names.len() < 6 && !names.contains(&'-') {
            names.push(
                self.connect(Duration::from_secs(2))
                    .and_then(|connection| connection.ask())
                    .unwrap_or('-'),
            );
        }
        names.sort_unstable();
        names.into_iter().collect()
    }

    /// The kernel's rules, as the balancer's own tool lists them.
    pub fn rules(&self) -> String {
        self.worker.shell(if on_ipvs() {
            "ipvsadm --save -n"
        } else {
            "nft list ruleset"
        })
    }

    pub fn has_rule_for(&self, name: char) -> bool {
        self.rules()
            .contains(&self.backend(name).address.to_string())
    }
}

impl Connection {
    /// The name of the backend at the other end.
    pub fn ask(&self) -> io::Result<char> {
        let mut name = [0];
        (&self.0).write_all(b"?")?;
        (&self.0).read_exact(&mut name)?;
        Ok(name[0].into())
    }
}

impl Keeper {
    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        if thread::panicking() {
            eprintln!("the keeper's log:\n{}", self.log());
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        thread::sleep(Duration::from_millis(100));
    }
}
