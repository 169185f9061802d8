//! The lab itself: what every other test takes for granted.

use std::{env, fs, panic, path::Path, process::Command};

use kbundle_tests::{BUSYBOX, Host, Lab, Run, standard_bundle, wait_until};

fn ssh(lab: &Lab, user: &str, host: &Host, script: &str) -> kbundle_tests::Output {
    let mut ssh = lab.command("ssh");
    ssh.args([
        "-F",
        "none",
        "-i",
        "id_ed25519",
        "-o",
        "UserKnownHostsFile=known_hosts",
    ]);
    ssh.args(["-o", "BatchMode=yes", "-o", "ConnectTimeout=2"]);
    ssh.arg(format!("{user}@{}", host.ip)).arg(script).run()
}

/// The lab's network namespaces and cgroups, as the machine sees them.
fn traces() -> String {
    let find =
        "find /run/netns /sys/fs/cgroup -name 'kbundle-lab*' ! -name kbundle-lab-runner -prune";
    Command::new("sh").args(["-c", find]).run().stdout
}

/// The machine's ID for a host's systemd.
fn init_process(host: &Host) -> String {
    let namespace = host.sh("readlink /proc/1/ns/pid");
    let is_inside = |path: &Path| {
        fs::read_link(path.join("ns/pid")).is_ok_and(|link| link == Path::new(&namespace))
    };
    let mut processes = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    processes
        .find(|path| is_inside(path))
        .unwrap()
        .display()
        .to_string()
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn hosts_are_blank_servers_behind_an_air_gap() {
    let lab = Lab::new();
    let [one, two] = lab.boot_all(["one", "two"]);
    let files = one.files();

    assert_eq!(ssh(&lab, "root", &one, "hostname").text(), "one");
    assert_eq!(ssh(&lab, "ops", &one, "sudo -n id -u").text(), "0");
    assert_eq!(one.sh("systemctl is-system-running --wait"), "running");
    assert_ne!(one.sh("cat /etc/machine-id"), two.sh("cat /etc/machine-id"));
    assert!(
        one.sh(&format!("head -n 1 </dev/tcp/{}/22", two.ip))
            .starts_with("SSH-2.0")
    );
    assert!(one.command_lines().iter().any(|line| line.contains("sshd")));
    one.try_sh("command -v containerd kubeadm python3").exits(1);

    assert_eq!(one.sh("ip route | cut -d' ' -f1"), "10.77.0.0/24");
    assert_eq!(
        lab.command("sh")
            .args(["-c", "ip route | cut -d' ' -f1"])
            .run()
            .text(),
        "10.77.0.0/24"
    );

    one.files().assert_same_as(&files);
    one.sh("touch /var/lib/new; echo >>/etc/hosts; rm /etc/issue");
    assert_eq!(
        one.files().changes_since(&files),
        [
            "changed /etc/hosts",
            "removed /etc/issue",
            "added /var/lib/new"
        ]
    );
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn hosts_lack_the_means_to_change_the_machine() {
    let lab = Lab::new();
    let host = lab.boot("one");
    // Only looks: were a guard missing, trying would harm the machine.
    let inspect = "setpriv --dump | grep bounding; grep Seccomp: /proc/self/status
        for path in /proc/sys/vm/swappiness /sys/kernel; do test -w $path && echo writable $path; done
        stat -f -c 'kernel.panic is on %T' /proc/sys/kernel/panic";
    for report in [ssh(&lab, "root", &host, inspect), host.try_sh(inspect)] {
        report.success().says("sys_admin").says("Seccomp:\t2");
        report
            .never_says("sys_time")
            .never_says("sys_module")
            .never_says("writable")
            .never_says("is on proc");
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_power_cycle_keeps_the_disk_and_loses_the_rest() {
    let lab = Lab::new();
    let host = lab.boot("one");
    host.write("/etc/lab/note", "kept");
    host.write("/var/lib/note", "kept");
    host.write("/run/note", "lost");
    host.sh("ip route add 10.1.0.0/16 dev eth0; sysctl net.ipv4.ip_forward=1");

    host.power_off();
    ssh(&lab, "root", &host, "true").exits(255);
    host.power_on();

    assert_eq!(
        ssh(&lab, "root", &host, "cat /etc/lab/note /var/lib/note").text(),
        "keptkept"
    );
    host.sh("test ! -e /run/note");
    assert_eq!(
        host.sh("ip route show 10.1.0.0/16; sysctl -n net.ipv4.ip_forward"),
        "0"
    );
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_failing_test_leaves_nothing() {
    let mut left = None;
    let failure = panic::catch_unwind(panic::AssertUnwindSafe(|| {
        let lab = Lab::new();
        left = Some((init_process(&lab.boot("one")), lab.path("")));
        panic!("on purpose");
    }));
    assert!(failure.is_err());
    let (process, directory) = left.unwrap();
    assert_eq!(traces(), "");
    assert!(!directory.exists());
    wait_until("the host's process is gone", 10, || {
        !Path::new(&process).exists()
    });
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn the_next_lab_sweeps_up_after_a_killed_one() {
    const VICTIM: &str = "KBUNDLE_LAB_VICTIM";
    if env::var_os(VICTIM).is_some() {
        let lab = Lab::new();
        println!("booted {}", init_process(&lab.boot("one")));
        lab.command("sleep").arg("120").run().success();
        return;
    }

    // The victim is this test, in a second process. It shares this lab's cgroup, which must be ready for it.
    drop(Lab::new());
    let mut rerun = Command::new(env::current_exe().unwrap());
    rerun.args([
        "--ignored",
        "--nocapture",
        "the_next_lab_sweeps_up_after_a_killed_one",
    ]);
    let victim = rerun.env(VICTIM, "1").start();
    wait_until("the victim has booted a host", 60, || {
        victim.printed().contains("booted ")
    });
    let printed = victim.kill().stdout;
    let process = printed.split_once("booted ").unwrap().1.trim();
    assert!(Path::new(process).exists());
    assert_ne!(traces(), "");

    drop(Lab::new());
    assert_eq!(traces(), "");
    let is_dead = || {
        fs::read(Path::new(process).join("cmdline"))
            .unwrap_or_default()
            .is_empty()
    };
    wait_until("the host's process has ended", 10, is_dead);
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn the_standard_bundle_builds_from_the_labs_artifacts() {
    let bundle = standard_bundle().to_str().unwrap();
    let lab = Lab::new();
    lab.kbundle(["verify", bundle]).success();
    lab.kbundle(["inspect", bundle])
        .success()
        .says("kube-apiserver")
        .says(BUSYBOX);
}
