//! Finds name servers that a pod can use. In a pod, a loopback one is the pod itself.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
};

use kbundle_protocol::{Resolver, ResolverFile, paths};
use serde_json::Value;

use super::reading::{command_line, flag, text};
use crate::host::process::Process;

/// After the host's own file, those in which local caches list the servers behind them.
const FILES: [&str; 3] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
];

pub fn find(kubelet: &[String]) -> Resolver {
    let own = for_pods(&[]);
    let judge = |path: &Path| {
        let found = text(path);
        // A link elsewhere is a stopgap for a file that has gone.
        let is_stopgap = path.is_symlink() && path != Path::new(FILES[0]);
        let is_usual =
            FILES.iter().any(|it| path == Path::new(it)) || path.starts_with(paths::CONFIG);
        let is_alike = match own.is_empty() {
            true => servers(&found).iter().all(is_usable),
            false => servers(&found) == servers(&own) && domains(&found) == domains(&own),
        };
        match path.exists() {
            false => ResolverFile::Missing,
            true if is_usual && is_alike && !is_stopgap => ResolverFile::Current,
            true => ResolverFile::Different,
        }
    };
    Resolver {
        servers: servers(&own),
        in_use: kubelets_file(kubelet).map(|path| (path.clone(), judge(&path))),
    }
}

/// By its command line, or else its configuration.
fn kubelets_file(kubelet: &[String]) -> Option<PathBuf> {
    let named = |config: &str| {
        Some(
            yaml_serde::from_str::<Value>(&text(config)).ok()?["resolvConf"]
                .as_str()?
                .to_owned(),
        )
    };
    let file = flag(kubelet, &["resolv-conf"])
        .map(str::to_owned)
        .or_else(|| named(paths::KUBELET_CONFIG))
        .or_else(|| named(paths::KUBEADM_KUBELET_CONFIG));
    file.filter(|it| !it.is_empty()).map(PathBuf::from)
}

/// The first of the host's files that has a usable server, without its other servers.
pub fn for_pods(borrowed: &[IpAddr]) -> String {
    let own = FILES.iter().find_map(|file| usable_part(&text(file)));
    own.unwrap_or_else(|| {
        borrowed
            .iter()
            .map(|server| format!("nameserver {server}\n"))
            .collect()
    })
}

pub fn usable_part(file: &str) -> Option<String> {
    let is_kept = |line: &&str| match line.split_whitespace().next() {
        Some("nameserver") => servers(line).iter().any(is_usable),
        keyword => matches!(keyword, Some("domain" | "options" | "search")),
    };
    let kept: String = file
        .lines()
        .filter(is_kept)
        .map(|line| format!("{line}\n"))
        .collect();
    (!servers(&kept).is_empty()).then_some(kept)
}

fn is_usable(server: &IpAddr) -> bool {
    !server.is_loopback() && !server.is_unspecified()
}

/// A pod keeps the file that it started with.
pub fn dns_is_stale() -> bool {
    let current = servers(
        &kubelets_file(&command_line("kubelet"))
            .map(text)
            .unwrap_or_default(),
    );
    let mut running = Process::all().filter(|it| {
        text(it.path("comm")) == "coredns\n" && text(it.path("cgroup")).contains("kubepods")
    });
    !current.is_empty()
        && running.any(|process| {
            let file = text(process.path("root/etc/resolv.conf"));
            let asks_the_cluster = domains(&file).is_some_and(|it| it.contains(".svc."));
            let own = servers(&file);
            !asks_the_cluster && !own.is_empty() && !own.iter().any(|it| current.contains(it))
        })
}

fn domains(file: &str) -> Option<&str> {
    file.lines()
        .rev()
        .find_map(|line| line.trim().strip_prefix("search"))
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

#[cfg(test)]
mod tests {
    use super::usable_part;

    #[test]
    fn pods_get_all_but_the_servers_that_they_cannot_reach() {
        let file = "# A cache\r\nnameserver 127.0.0.1\r\nnameserver fe80::1%eth0\nnameserver 192.0.2.1\nsearch a.example b.example\noptions timeout:1";
        assert_eq!(
            usable_part(file).unwrap(),
            "nameserver 192.0.2.1\nsearch a.example b.example\noptions timeout:1\n"
        );
        assert_eq!(
            usable_part("nameserver 127.0.0.53\nsearch a.example\n"),
            None
        );
    }
}
