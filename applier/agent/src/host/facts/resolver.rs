//! Finds name servers that a pod can use. In a pod, a loopback one is the pod itself.

use std::net::IpAddr;

use kbundle_protocol::Resolver;

use super::reading::text;

/// After the host's own file, those in which local caches list the servers behind them.
const FILES: [&str; 3] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
];

pub fn find() -> Resolver {
    let listed = FILES.map(|file| (file, servers(&text(file))));
    let usable = |server: &IpAddr| !server.is_loopback() && !server.is_unspecified();
    match listed
        .iter()
        .find(|(_, servers)| !servers.is_empty() && servers.iter().all(usable))
    {
        Some((file, servers)) => Resolver {
            servers: servers.clone(),
            file: Some(file.into()),
        },
        None => {
            let all = listed.into_iter().flat_map(|(_, servers)| servers);
            Resolver {
                servers: all.filter(usable).collect(),
                file: None,
            }
        }
    }
}

pub fn servers(file: &str) -> Vec<IpAddr> {
    let server = |line: &str| {
        line.trim()
            .strip_prefix("nameserver")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    file.lines().filter_map(server).collect()
}
