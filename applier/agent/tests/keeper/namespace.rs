//! Nameless network namespaces with no route out. They vanish with the test, however it ends.

use std::{
    fs::File,
    os::fd::AsRawFd,
    process::{self, Command},
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};

pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("making a network namespace needs root");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespace = Self(thread::spawn(make).join().unwrap());
        namespace.shell("ip link set lo up");
        namespace
    }

    /// Runs `work` inside. The sockets, threads and processes that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            inside
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn shell(&self, script: &str) -> String {
        let output = self.enter(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// Joins two namespaces by an interface of the same name in both, with each side's addresses.
    pub fn cable(&self, interface: &str, addresses: &[&str], peer: &Self, peer_addresses: &[&str]) {
        let path = format!("/proc/{}/fd/{}", process::id(), peer.0.as_raw_fd());
        self.shell(&format!(
            "ip link add {interface} type veth peer name {interface} netns {path}"
        ));
        for (side, addresses) in [(self, addresses), (peer, peer_addresses)] {
            let mut script = format!(
                "echo 0 >/proc/sys/net/ipv6/conf/{interface}/accept_dad; ip link set {interface} up"
            );
            for address in addresses {
                let usable_at_once = if address.contains(':') { "nodad" } else { "" };
                script += &format!("; ip address add {address} dev {interface} {usable_at_once}");
            }
            side.shell(&script);
        }
    }
}
