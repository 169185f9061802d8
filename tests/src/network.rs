//! The air gap: a bridge in the operator's network namespace, and one namespace per host plugged into it.

use std::{fs, net::Ipv4Addr, process::Command};

use crate::Run;

const PREFIX: &str = "kbundle-lab-";
const OPERATOR: &str = "kbundle-lab-operator";
pub const OPERATOR_IP: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

/// The address of the host that boots `index`th.
pub fn host_ip(index: usize) -> Ipv4Addr {
    assert!(index < 240, "the lab's subnet is full");
    Ipv4Addr::new(10, 77, 0, 11 + index as u8)
}

/// nsenter's option for the operator's namespace.
pub fn enter_operator() -> String {
    format!("--net=/run/netns/{OPERATOR}")
}

/// nsenter's option for a host's namespace.
pub fn enter_host(ip: Ipv4Addr) -> String {
    format!("--net=/run/netns/{}", namespace(ip))
}

pub fn create_bridge() {
    ip(&format!("netns add {OPERATOR}"));
    ip(&format!("-n {OPERATOR} link set lo up"));
    // Left alone, a bridge changes its MAC address as ports come and go.
    ip(&format!(
        "-n {OPERATOR} link add lab address {} up type bridge",
        mac(OPERATOR_IP)
    ));
    ip(&format!(
        "-n {OPERATOR} address add {OPERATOR_IP}/24 dev lab"
    ));
}

/// Makes a new namespace, so that a reboot loses routes, rules and sysctls as a real one does.
pub fn plug(address: Ipv4Addr) {
    let (host, port, mac) = (namespace(address), port(address), mac(address));
    ip(&format!("netns add {host}"));
    ip(&format!(
        "-n {OPERATOR} link add {port} type veth peer name eth0 address {mac} netns {host}"
    ));
    // A port needs no address, and each would take entries in the machine's one neighbour table.
    ip(&format!("-n {OPERATOR} link set {port} addrgenmode none"));
    ip(&format!("-n {OPERATOR} link set {port} master lab up"));
    ip(&format!("-n {host} address add {address}/24 dev eth0"));
    ip(&format!("-n {host} link set eth0 up"));
    ip(&format!("-n {host} link set lo up"));
    // As a booting server's gratuitous ARP does. A lookup begun while it was off would fail the next login.
    ip(&format!(
        "-n {OPERATOR} neighbour replace {address} lladdr {mac} dev lab nud stale"
    ));
}

/// A port on the bridge for QEMU, and its name.
pub fn plug_tap(address: Ipv4Addr) -> String {
    let port = port(address);
    ip(&format!("-n {OPERATOR} tuntap add {port} mode tap"));
    ip(&format!("-n {OPERATOR} link set {port} addrgenmode none"));
    ip(&format!("-n {OPERATOR} link set {port} master lab up"));
    port
}

/// A further card on the same bridge. It is gone after a reboot.
pub fn plug_another(address: Ipv4Addr, name: &str, network: &str) {
    let (host, port) = (namespace(address), format!("{}{name}", port(address)));
    ip(&format!(
        "-n {OPERATOR} link add {port} type veth peer name {name} netns {host}"
    ));
    ip(&format!("-n {OPERATOR} link set {port} master lab up"));
    ip(&format!("-n {host} address add {network} dev {name}"));
    ip(&format!("-n {host} link set {name} up"));
}

pub fn unplug(address: Ipv4Addr) {
    ip(&format!("-n {OPERATOR} link delete {}", port(address)));
    if std::path::Path::new("/run/netns")
        .join(namespace(address))
        .exists()
    {
        ip(&format!("netns delete {}", namespace(address)));
    }
}

pub fn remove_all() {
    for entry in fs::read_dir("/run/netns").into_iter().flatten().flatten() {
        if let Some(name) = entry
            .file_name()
            .to_str()
            .filter(|name| name.starts_with(PREFIX))
        {
            ip(&format!("netns delete {name}"));
        }
    }
}

fn namespace(address: Ipv4Addr) -> String {
    format!("{PREFIX}{address}")
}

fn port(address: Ipv4Addr) -> String {
    format!("port{}", address.octets()[3])
}

/// The same after a reboot, so that the neighbours' ARP caches stay right.
pub fn mac(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}

fn ip(arguments: &str) {
    Command::new("ip")
        .args(arguments.split(' '))
        .run()
        .success();
}
