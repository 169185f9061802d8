//! Learns a run's real secrets from the hosts, in order to look for them where they must not be.

use std::{collections::BTreeSet, thread, time::Duration};

use kbundle_tests::{Host, Lab, Output, Run, Running};

/// kubeadm gets its configuration as a file in the agent's memory.
const HARVEST: &str = r#"for file in $(find /proc/[0-9]*/fd -lname '/memfd:kbundle*' 2>/dev/null); do cat "$file"; done 2>/dev/null |
  sed -nE 's/.*"(tlsBootstrapToken|certificateKey)": "([a-z0-9]{6}\.)?(.*)".*/\3/p'"#;

#[derive(Default)]
pub struct Watched {
    secrets: BTreeSet<String>,
    command_lines: BTreeSet<String>,
}

/// Samples the hosts for as long as `run` takes.
pub fn watch(hosts: &[&Host], mut run: Running) -> (Output, Watched) {
    let mut watched = Watched::default();
    while run.is_running() {
        for host in hosts {
            let lines = host.command_lines();
            if lines.iter().any(|line| line.contains("bin/kubeadm")) {
                watched
                    .secrets
                    .extend(host.try_sh(HARVEST).stdout.lines().map(str::to_owned));
            }
            watched.command_lines.extend(lines);
        }
        thread::sleep(Duration::from_millis(400));
    }
    (run.wait(), watched)
}

impl Watched {
    pub fn assert_nothing_leaked(mut self, lab: &Lab, output: &Output, hosts: &[&Host]) {
        let lengths: BTreeSet<_> = self.secrets.iter().map(String::len).collect();
        assert_eq!(
            lengths,
            [16, 64].into(),
            "a token and a certificate key should have been seen"
        );
        assert!(
            self.command_lines
                .iter()
                .any(|line| line.contains("kubeadm join"))
        );
        let keys = hosts[0].sh("sed -sn 2p /etc/kubernetes/pki/*.key; sed -n 's/.*client-key-data: //p' /etc/kubernetes/admin.conf");
        let (credentials, keys) = (self.secrets.clone(), keys.lines().map(str::to_owned));
        self.secrets.extend(keys);

        let command_lines = Vec::from_iter(self.command_lines).join("\n");
        lab.kbundle(["kubeconfig"]).success();
        let logs = lab
            .command("sh")
            .args(["-c", "cat .local/state/kbundle/logs/*"])
            .run()
            .text();
        assert!(
            logs.contains("[kubelet-start]") && logs.contains(": kubeconfig"),
            "the logs are not whole"
        );
        let mut places = vec![
            ("the output".to_owned(), output.printed()),
            ("kbundle's logs".to_owned(), logs),
            ("a process list".to_owned(), command_lines),
        ];
        places.extend(hosts.iter().map(|host| {
            (
                format!("{}'s logs", host.name),
                host.sh("journalctl; cat /var/log/pods/*/*/*"),
            )
        }));
        for (place, text) in &places {
            assert!(
                !self.secrets.iter().any(|secret| text.contains(secret)),
                "a secret is in {place}"
            );
        }

        let search = format!(
            "grep -rlF -e {} /etc /opt/cni /root /run /tmp /var/lib/kubelet /var/lib/kbundle/*.json -D skip -s || true",
            Vec::from_iter(credentials.clone()).join(" -e ")
        );
        for host in hosts {
            assert_eq!(
                host.sh(&search),
                "",
                "a secret is in a file on {}",
                host.name
            );
        }
        // The search must be able to find one.
        hosts[0].write("/tmp/planted", credentials.first().unwrap());
        assert_eq!(hosts[0].sh(&search), "/tmp/planted");
        hosts[0].sh("rm /tmp/planted");
    }
}
