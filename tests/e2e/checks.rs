//! Blockers are all reported together, each with its remedy, before anything changes.

use kbundle_tests::Lab;

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn one_pass_finds_every_blocker() {
    let lab = Lab::new();
    let hosts = lab.boot_all([
        "cp1", "small", "twin1", "twin2", "busy", "walled", "alien", "bare", "docker",
    ]);
    let [cp1, small, twin1, twin2, busy, walled, alien, bare, docker] = &hosts;
    let mut inventory = lab.inventory();
    inventory.control_plane(cp1);
    for host in &hosts[1..] {
        inventory.worker(host);
    }

    cp1.sh("mkdir -p /var/lib/etcd/member; taskset -p 1 $(systemctl show -P MainPID ssh)");
    small.sh("mkdir /var/lib/containerd; mount -t tmpfs -o size=50M,mode=755 tmpfs /var/lib/containerd; mount -t tmpfs -o noexec,mode=755 tmpfs /opt");
    twin1.sh("hostname ubuntu");
    twin2.sh(&format!(
        "hostname Ubuntu; echo {} >/etc/machine-id",
        twin1.sh("cat /etc/machine-id")
    ));
    inventory.unname(twin1).unname(twin2);
    busy.sh("systemd-run --quiet --property Type=exec /usr/sbin/sshd -D -p 10250; until ss -ltn | grep -q 10250; do sleep 0.1; done");
    busy.add_interface("eth1", "10.244.9.1/24");
    walled.sh("iptables -A INPUT -p tcp --dport 10250 -j REJECT");
    walled.pretend_to_run("ufw");
    alien.write("/etc/kubernetes/kubelet.conf", "");
    busy.write("/etc/cni/net.d/10-calico.conflist", "{}");
    twin1.write(
        "/usr/lib/systemd/system/kubelet.service.d/20-standalone.conf",
        "[Service]\nExecStart=\nExecStart=/usr/bin/kubelet\n",
    );
    // None of these would take effect.
    for file in [
        "/etc/cni/net.d/99-loopback.conf",
        "/etc/cni/net.d/05-old.conflist.bak",
        "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf",
        "/usr/lib/systemd/system/kubelet.service.d/20-masked.conf",
    ] {
        walled.write(file, "ExecStart=\n");
    }
    walled.write("/etc/systemd/system/kubelet.service.d/20-masked.conf", "");
    bare.sh("rm /usr/sbin/losetup /usr/sbin/nft");
    docker.install_containerd("disabled_plugins = ['cri']");
    inventory.set("cluster.vip = '10.96.0.7'").write();

    let before = cp1.files();
    let refused = lab.apply(&["--json"]);
    let twins = format!("node-name: {} {}", twin1.ip, twin2.ip);
    let expected = [
        "commands: bare",
        "cpus: cp1",
        "directories: small",
        "disk: small",
        "etcd-data: cp1",
        "leftovers: busy",
        "leftovers: ubuntu",
        "machine-id: ubuntu ubuntu",
        &twins,
        "other-cluster: alien",
        "overlap:",
        "overlap: busy",
        "ports: busy",
        "reachability: cp1",
        "runtime: docker",
    ];
    assert_eq!(refused.exits(3).blockers(), expected);
    refused
        .says("on walled: ufw allow 10250/tcp")
        .says("losetup, nft")
        .says("20-standalone.conf would replace the kubelet's command")
        .says("10-calico.conflist would give pods");
    cp1.files().assert_same_as(&before);

    // Waivers are by name, and none puts data at risk.
    let waived = [
        "--json",
        "--limit",
        "cp1,walled",
        "--skip-check",
        "cpus,firewalld,fapolicyd,overlap,reachability",
    ];
    assert_eq!(lab.apply(&waived).exits(3).blockers(), ["etcd-data: cp1"]);
    lab.apply(&["--skip-check", "etcd-data"]).exits(2);
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn no_cluster_is_created_on_a_guess() {
    let lab = Lab::new();
    let [cp1, cp2, w1] = lab.boot_all(["cp1", "cp2", "w1"]);
    let mut inventory = lab.inventory();
    inventory
        .control_plane(&cp1)
        .control_plane(&cp2)
        .worker(&w1)
        .write();
    cp1.sh("systemctl stop ssh");
    assert_eq!(
        lab.apply(&["--json"]).exits(3).blockers(),
        ["connect: cp1", "no-cluster:"]
    );
    insta::assert_snapshot!(lab.apply(&[]).exits(3).stderr);
    assert_eq!(
        lab.apply(&["--json", "--exclude", "control-plane"])
            .exits(3)
            .blockers(),
        ["no-cluster:"]
    );

    inventory
        .remove(&cp1)
        .set_host(&w1, "node-ip = '10.77.0.99'")
        .write();
    cp2.write("/usr/local/bin/uname", "#!/bin/sh\necho aarch64");
    cp2.sh("chmod +x /usr/local/bin/uname");
    lab.apply(&[])
        .exits(3)
        .says("cp2: access: it is linux/arm64")
        .says("w1: node-ip: 10.77.0.99 is not one of its addresses");

    let arm64 = include_bytes!("../fixtures/formats/bundle-v1-arm64.kb");
    inventory
        .remove(&cp2)
        .remove(&w1)
        .control_plane(&w1)
        .write();
    lab.run_with("apply", &lab.write("arm64.kb", arm64))
        .exits(3)
        .says("w1: platform: it is linux/amd64, which the bundle lacks");
}

mod sweep {
    use kbundle_tests::{Guest, GuestFiles};

    use super::*;

    /// Only a guest has a clock of its own.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_host_whose_clock_is_off_is_refused() {
        let (guest, lab) = (Guest::boot(GuestFiles::new()), Lab::new());
        let cp1 = lab.boot("cp1");
        lab.write(
            "ssh_config",
            guest.ssh_config() + "Host *\nIdentityFile id_ed25519\nUserKnownHostsFile known_hosts",
        );
        lab.write(
            "hosts.toml",
            format!(
                "ssh = {{ user = 'root', config = 'ssh_config' }}
                 host = [
                   {{ address = '{}', role = 'master' }},
                   {{ address = 'guest', name = 'late', role = 'worker', node-ip = '10.0.2.15' }},
                 ]",
                cp1.ip
            ),
        );
        let check = |flags: &[&str]| {
            lab.apply(
                &[
                    &[
                        "--dry-run",
                        "--skip-check",
                        "disk,memory,pod-network,reachability",
                    ],
                    flags,
                ]
                .concat(),
            )
        };
        check(&[]).success();
        guest.sh("date --set '-1 hour'");
        assert_eq!(
            check(&["--json"])
                .exits(3)
                .says("seconds behind cp1's")
                .blockers(),
            ["clock: late"]
        );
    }
}
