//! Logging in to hosts as sites really allow it. A dry run shows that kbundle reached root and ran its agent.

use std::{fs, io::Write, process::Stdio};

use kbundle_tests::{Host, Lab, Run, kbundle_bin, standard_bundle, wait_until};

const DRY: &[&str] = &["--dry-run"];

fn configure_sshd(host: &Host, settings: &str) {
    host.write("/etc/ssh/sshd_config.d/00-test.conf", settings);
    host.sh("systemctl restart ssh");
}

/// Runs a dry run on a terminal, typing each answer when its question shows. Gives all that was shown.
fn on_a_terminal(lab: &Lab, dialogue: &[(&str, &str)]) -> String {
    let command = format!(
        "'{}' apply '{}' --dry-run",
        kbundle_bin().display(),
        standard_bundle().display()
    );
    let mut terminal = lab.command("script");
    terminal.args([
        "--quiet",
        "--flush",
        "--return",
        "--command",
        &command,
        "screen",
    ]);
    let mut terminal = terminal
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let script = terminal.id();
    let screen = || fs::read_to_string(lab.path("screen")).unwrap_or_default();
    for (question, answer) in dialogue {
        wait_until(question, 30, || screen().contains(question));
        // A password typed before its prompt has turned echo off would be shown.
        let silent = || {
            lab.command("sh")
                .args([
                    "-c",
                    &format!("stty -a -F /proc/$(pgrep -P {script})/fd/0 | grep -e '-echo '"),
                ])
                .run()
                .succeeded()
        };
        wait_until("echo to be off", 30, || {
            !question.contains("password") || silent()
        });
        writeln!(terminal.stdin.as_ref().unwrap(), "{answer}").unwrap();
    }
    wait_until("kbundle to end", 60, || {
        terminal.try_wait().unwrap().is_some()
    });
    assert!(terminal.wait().unwrap().success(), "{}", screen());
    screen()
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn unknown_host_keys_are_shown_together_and_a_changed_one_is_refused() {
    let lab = Lab::new();
    let [cp1, w1] = lab.boot_all(["cp1", "w1"]);
    lab.inventory().control_plane(&cp1).worker(&w1).write();
    let fingerprints = [&cp1, &w1]
        .map(|host| host.sh("ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub | cut -d' ' -f2"));

    lab.write("known_hosts", "");
    lab.apply(DRY)
        .exits(3)
        .says(&fingerprints[0])
        .says(&fingerprints[1])
        .says("--accept-new-host-keys");
    let screen = on_a_terminal(&lab, &[("Trust them?", "y")]);
    assert!(
        screen.matches("Trust them?").count() == 1
            && fingerprints.iter().all(|key| screen.contains(key))
    );
    lab.apply(DRY).success();

    lab.write("known_hosts", "");
    lab.apply(&["--dry-run", "--accept-new-host-keys"])
        .success();
    lab.apply(DRY).success();

    // Knowing only another type of a host's keys is no mismatch.
    cp1.sh("ssh-keygen -q -t ecdsa -N '' -f /etc/ssh/ssh_host_ecdsa_key; systemctl restart ssh");
    let line = |host: &Host, kind: &str| {
        format!(
            "{} {}\n",
            host.ip,
            host.sh(&format!("cat /etc/ssh/ssh_host_{kind}_key.pub"))
        )
    };
    lab.write("known_hosts", line(&cp1, "ecdsa") + &line(&w1, "ed25519"));
    lab.apply(DRY).success();

    w1.sh("rm /etc/ssh/ssh_host_*; ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key; systemctl restart ssh");
    lab.apply(&["--accept-new-host-keys"])
        .exits(3)
        .says("w1: access: its host key is not the known one");
    cp1.sh("test ! -e /var/lib/kbundle");
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn passwords_come_from_a_prompt_a_variable_or_a_file() {
    const PASSWORD: &str = "it's $ecret \\n";
    let lab = Lab::new();
    let [cp1, w1] = lab.boot_all(["cp1", "w1"]);
    for host in [&cp1, &w1] {
        host.write("/tmp/password", format!("ops:{PASSWORD}\n"));
        host.sh("chpasswd </tmp/password; echo 'ops ALL=(ALL) ALL' >/etc/sudoers.d/ops");
        configure_sshd(host, "PubkeyAuthentication no\nPasswordAuthentication yes");
    }
    let mut inventory = lab.inventory();
    inventory
        .control_plane(&cp1)
        .worker(&w1)
        .set("ssh.user = 'ops'")
        .write();
    lab.apply(DRY)
        .exits(3)
        .says("cp1, w1: access")
        .says("set `password`");

    let screen = on_a_terminal(
        &lab,
        &[("SSH password", PASSWORD), ("sudo password", PASSWORD)],
    );
    assert!(
        screen.matches("password").count() == 2 && !screen.contains(PASSWORD),
        "{screen}"
    );

    inventory
        .set("ssh.password.env = 'LOGIN'\nssh.sudo-password.file = 'sudo password'")
        .write();
    lab.write("sudo password", format!("{PASSWORD}\r\n"));
    let with = |password: &str| {
        lab.apply_command(&["--dry-run", "-vv"])
            .env("LOGIN", password)
            .run()
    };
    with(PASSWORD).success().never_says(PASSWORD);
    lab.apply(DRY).exits(3).says("$LOGIN");
    with("wrong").exits(3).says("Permission denied");
    lab.write("sudo password", "wrong");
    with(PASSWORD)
        .exits(3)
        .says("sudo did not accept the password");
    assert!(!w1.sh("journalctl").contains(PASSWORD));
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn one_login_to_a_jump_host_serves_all_behind_it() {
    let lab = Lab::new();
    let [jump, cp1, w1, w2] = lab.boot_all(["jump", "cp1", "w1", "w2"]);
    for host in [&cp1, &w1, &w2] {
        host.sh(&format!(
            "iptables -A INPUT -s {} -j REJECT",
            Lab::OPERATOR_IP
        ));
    }
    let logins = || jump.sh("journalctl --sync; journalctl --unit ssh | grep -c Accepted");
    let mut inventory = lab.inventory();
    inventory.control_plane(&cp1).worker(&w1).worker(&w2);
    inventory
        .clone()
        .set(&format!("ssh.jump = 'ops@{}'", jump.ip))
        .write();
    lab.apply(DRY).success();
    assert_eq!(logins(), "1");

    // The same through aliases, with the key only in ssh-agent.
    let config = format!(
        "Host node-a\n HostName {}\nHost node-b\n HostName {}\nHost node-*\n ProxyJump bastion\nHost bastion\n HostName {}\n",
        cp1.ip, w1.ip, jump.ip
    );
    lab.write("ssh config", config + "Host *\n User ops\n RequestTTY force\n ControlPersist 1h\n UserKnownHostsFile known_hosts\n");
    lab.write("hosts.toml", "ssh.config = 'ssh config'\nhost = [{ address = 'node-a', role = 'master' }, { address = 'node-b', role = 'worker' }]");
    let mut agent = lab.command("ssh-agent");
    agent
        .args([
            "sh",
            "-c",
            r#"ssh-add id_ed25519 && "$0" apply "$1" --dry-run --limit cp1,w1"#,
        ])
        .arg(kbundle_bin())
        .arg(standard_bundle());
    agent.run().success().says("\nw1\n");
    assert_eq!(logins(), "2");
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_noisy_hardened_login_makes_no_difference() {
    let lab = Lab::new();
    let cp1 = lab.boot("cp1");
    let mut inventory = lab.inventory();
    inventory
        .control_plane(&cp1)
        .set("ssh.user = 'ops'")
        .write();
    let plain = lab.apply(DRY).text();

    cp1.harden_login();
    let before = cp1.files();
    assert_eq!(lab.apply(DRY).text(), plain);
    cp1.files().assert_same_as(&before);

    // As a busy sshd does, the host turns the first connection away.
    cp1.sh("iptables -A INPUT -p tcp --dport 22 --syn -m limit --limit 1/hour --limit-burst 1 -j REJECT --reject-with tcp-reset");
    assert_eq!(lab.apply(DRY).text(), plain);
    assert_eq!(
        cp1.sh("iptables -nvxL INPUT | awk '/REJECT/ { print $1 }'"),
        "1"
    );

    cp1.sh("echo 'Defaults requiretty' >>/etc/sudoers.d/ops");
    lab.apply(DRY)
        .exits(3)
        .says("must have a tty")
        .says("requiretty");
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn the_operators_own_machine_needs_no_ssh() {
    let lab = Lab::new();
    let cp1 = lab.boot("cp1");
    cp1.write("/srv/kbundle", fs::read(kbundle_bin()).unwrap());
    cp1.write("/srv/bundle.kb", fs::read(standard_bundle()).unwrap());
    cp1.sh("systemctl stop ssh; cd /srv; chmod +x kbundle; ./kbundle init --local; runuser -u ops ./kbundle stage bundle.kb");
    cp1.try_sh("cd /srv; ./kbundle apply bundle.kb --dry-run")
        .success()
        .says("create the cluster")
        .never_says("deliver");
}

mod sweep {
    use kbundle_tests::prove_cluster;

    use super::*;

    const VALUE: &str = "a-value-that-only-the-cluster-may-know";
    const TOKEN: &str = r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b";

    /// A pattern for `text` as it is, in hex, and in base64 from each of the three places where it can start.
    fn in_any_form(host: &Host, text: &str) -> String {
        let base64 = (0..3).map(|skip| {
            let rest = &text[skip..];
            let whole = &rest[..rest.len() / 3 * 3];
            host.sh(&format!("printf %s '{whole}' | base64 -w0"))
        });
        let forms = [text.to_owned(), hex::encode(text)]
            .into_iter()
            .chain(base64);
        Vec::from_iter(forms.map(|form| format!(r"\Q{form}\E"))).join("|")
    }

    /// Whether sudo has recorded a match.
    fn is_logged(host: &Host, pattern: &str) -> bool {
        // A log is whole once its sudo has ended.
        wait_until("sudo to end", 30, || {
            !host.try_sh("pgrep -x sudo").succeeded()
        });
        let count = host.sh(&format!(
            "find /var/log/sudo-io -type f -exec zcat -f {{}} + | {{ LC_ALL=C grep -acP '{pattern}' || [ $? = 1 ]; }}"
        ));
        count != "0"
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn sudos_log_of_input_and_output_shows_the_calls_and_no_secret() {
        let lab = Lab::new();
        let [cp1, w1] = lab.boot_all(["cp1", "w1"]);
        for host in [&cp1, &w1] {
            host.write(
                "/etc/sudoers.d/audit",
                "Defaults log_input\nDefaults log_output\n",
            );
        }
        lab.inventory()
            .control_plane(&cp1)
            .worker(&w1)
            .set("ssh.user = 'ops'")
            .write();

        w1.sh("mkdir -p /var/log/sudo-io; mount -t tmpfs -o size=20m small /var/log/sudo-io");
        lab.apply(&["--dry-run"])
            .exits(3)
            .says("w1: disk")
            .says("/var/log/sudo-io");
        w1.sh("umount -l /var/log/sudo-io");
        lab.apply(&[]).success();
        cp1.kubectl(&format!(
            "create secret generic site --from-literal=key={VALUE}"
        ));
        lab.run("backup -o lab.backup").success();

        // Programs in the packs hold the words of a key's heading too, so the search is for the keys themselves.
        let key = |name| cp1.sh(&format!("sed -n 3p /etc/kubernetes/pki/{name}.key"));
        let secrets = [
            // As kubeadm's configuration, and a Secret for the API, would hold it.
            (
                "a token",
                format!(r#"[tT]oken\W{{1,8}}{TOKEN}|token-secret\\":"#),
            ),
            ("the CA's key", in_any_form(&cp1, &key("ca"))),
            ("the service accounts' key", in_any_form(&cp1, &key("sa"))),
            ("a Secret's value", in_any_form(&cp1, VALUE)),
        ];
        let logged = |host| {
            let found = secrets
                .iter()
                .filter(|(_, pattern)| is_logged(host, pattern));
            Vec::from_iter(found.map(|(name, _)| *name))
        };
        assert_eq!([logged(&cp1), logged(&w1)], [[""; 0]; 2]);
        assert!(is_logged(&cp1, r#"\{"ReadBackup":\{"#));
        assert!(is_logged(&w1, r#"\{"Kubeadm":.*"join""#));
        assert!(is_logged(&w1, r#""text":"[^"]*ExecStart="#));

        // The search finds each of them when it does pass through sudo.
        cp1.sh(&format!(
            "cd /etc/kubernetes/pki
             {{ echo token: abcdef.0123456789abcdef; base64 -w0 ca.key; od -An -v -tx1 sa.key | tr -d ' \\n'; echo {VALUE}; }} |
             runuser -u ops -- sudo cat >/dev/null"
        ));
        assert_eq!(logged(&cp1).len(), secrets.len());
        prove_cluster(&cp1, &["cp1", "w1"]);
    }
}
