//! The logs and the state that a support archive holds. Nothing is read that is not listed here.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use kbundle_protocol::Secret;

use super::{command, files};

/// No command line of a process is among them: workloads have passwords there.
const COMMANDS: [(&str, &str); 13] = [
    ("addresses", "ip address"),
    ("disks", "df -h -x overlay -x tmpfs"),
    ("failed-units", "systemctl --failed --no-pager"),
    (
        "images",
        "/opt/kbundle/current/bin/ctr --namespace k8s.io images list",
    ),
    ("ip6tables", "ip6tables-save"),
    ("iptables", "iptables-save"),
    ("kernel", "uname -a"),
    ("load", "cat /proc/loadavg /proc/uptime /proc/meminfo"),
    ("nftables", "nft list ruleset"),
    ("os-release", "cat /etc/os-release"),
    ("routes", "ip route show table all"),
    ("routes6", "ip -6 route"),
    (
        "units",
        "systemctl show --property=Id,ActiveState,SubState,NRestarts,ActiveEnterTimestamp containerd kubelet kbundle-*",
    ),
];
const JOURNALS: [(&str, &str); 4] = [
    ("containerd", "--unit=containerd"),
    ("kbundle", "--unit=kbundle-*"),
    ("kernel", "--dmesg"),
    ("kubelet", "--unit=kubelet"),
];
/// In kube-system, by how their names start.
const PODS: [&str; 7] = [
    "coredns-",
    "etcd-",
    "kbundle-lvscare-",
    "kube-apiserver-",
    "kube-controller-manager-",
    "kube-proxy-",
    "kube-scheduler-",
];
const POD_BYTES: u64 = 256 << 10;
const OUTPUT_BYTES: usize = 1 << 20;

pub fn collect() -> BTreeMap<String, Secret> {
    let mut found = BTreeMap::new();
    for (name, line) in COMMANDS {
        found.insert(format!("system/{name}.txt"), output(line));
    }
    for (name, filter) in JOURNALS {
        let line =
            format!("journalctl {filter} --lines=2000 --output=short-iso --no-pager --quiet");
        found.insert(format!("logs/{name}.log"), output(&line));
    }
    for pod in files::entries(Path::new("/var/log/pods")) {
        let directory = name_of(&pod);
        let name = directory.strip_prefix("kube-system_").unwrap_or_default();
        if !PODS.iter().any(|prefix| name.starts_with(prefix)) {
            continue;
        }
        for container in files::entries(&pod) {
            let mut logs = files::entries(&container);
            logs.retain(|log| log.extension().is_some_and(|ending| ending == "log"));
            logs.sort_unstable_by_key(|log| log.metadata().and_then(|log| log.modified()).ok());
            // The life before this one says why it ended.
            for log in logs.iter().rev().take(2) {
                let text = tail(log).unwrap_or_else(|error| format!("not read: {error}\n"));
                found.insert(
                    format!("logs/{name}/{}-{}", name_of(&container), name_of(log)),
                    text.into(),
                );
            }
        }
    }
    found
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// What it printed, well or not. On a broken host a command may hang, on a dead mount for one.
fn output(line: &str) -> Secret {
    let mut limited = command::new("timeout");
    limited.args(["--signal=KILL", "10"]).args(line.split(' '));
    match command::attempt(limited) {
        Ok(output) => {
            let start = output.text.len().saturating_sub(OUTPUT_BYTES);
            let ending = if output.success {
                ""
            } else {
                "[the command failed]\n"
            };
            format!(
                "$ {line}\n{}{ending}",
                whole_lines(&output.text.as_bytes()[start..], start > 0)
            )
        }
        Err(error) => format!("$ {line}\n{error:#}\n"),
    }
    .into()
}

fn tail(log: &Path) -> io::Result<String> {
    let mut file = File::open(log)?;
    let start = file.metadata()?.len().saturating_sub(POD_BYTES);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(POD_BYTES).read_to_end(&mut bytes)?;
    Ok(whole_lines(&bytes, start > 0))
}

/// A line that was cut could start in the middle of a secret, which would then go unrecognised.
fn whole_lines(bytes: &[u8], was_cut: bool) -> String {
    let text = String::from_utf8_lossy(bytes);
    match was_cut {
        true => text.split_once('\n').unwrap_or_default().1.to_owned(),
        false => text.into_owned(),
    }
}
