//! Hosts that are virtual machines, with their own kernels and firewalls.

use std::{fs, path::PathBuf};

use kbundle_tests::{Lab, Run, Upstream};

/// For a cluster's only control plane, which would otherwise lose its own elections when the machine is busy.
pub const EMULATED: &str = "cluster.controller-manager.args.leader-elect = 'false'\ncluster.scheduler.args.leader-elect = 'false'";

/// `more` ends the manifest.
pub fn bundle_with_containerd_2(lab: &Lab, kubernetes: &str, more: &str) -> PathBuf {
    let (upstream, directory) = (Upstream::start_with(kubernetes, 2), lab.path(kubernetes));
    fs::create_dir_all(&directory).unwrap();
    let mut build = upstream.cached_build_command(&directory);
    fs::write(directory.join("kbundle.toml"), upstream.manifest() + more).unwrap();
    build.run().success();
    directory.join("bundle.kb")
}

mod sweep {
    use kbundle_tests::{BUSYBOX, KUBERNETES, Manner, Pod, prove_cluster, retry, standard_bundle};

    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn kube_proxy_and_an_lvscare_image_share_ipvs_and_backups_go_to_nfs() {
        let (lab, image) = (Lab::new(), "example.com/lvscare:1");
        crate::static_pod::add_keeper_image(&lab.path("images"), image);
        let lvscare = format!("[lvscare]\nimage = {{ name = '{image}', from = 'oci:../images' }}");
        let bundle = bundle_with_containerd_2(&lab, KUBERNETES, &lvscare);
        let [cp1, w1] = ["cp1", "w1"].map(|name| lab.boot_vm(name, Manner::Ubuntu));
        w1.sh("mkdir /srv/shared; echo '/srv/shared *(rw,no_root_squash,no_subtree_check)' >/etc/exports; systemctl start nfs-server");
        cp1.sh(&format!(
            "mount --mkdir -t nfs4 {}:/srv/shared /mnt/shared",
            w1.ip
        ));
        lab.inventory()
            .control_plane(&cp1)
            .worker(&w1)
            .set(EMULATED)
            .set("cluster.kube-proxy = 'ipvs'\nbackup.directory = '/mnt/shared/backups'")
            .write();
        lab.run_with("apply", &bundle).success();
        prove_cluster(&cp1, &["w1"]);

        let both_are_there = || {
            retry("IPVS has the VIP and the Services", 120, || {
                w1.try_sh("ipvsadm -Ln -t 10.103.97.2:6443 | grep Masq; ipvsadm -Ln -u 10.96.0.10:53 | grep Masq").result()
            })
        };
        both_are_there();
        w1.sh("find /srv/shared/backups -type f -size +100k | grep .");
        // Only the VIP: up to 1.34.3, kube-proxy looks at its own once an hour.
        w1.sh("pgrep -x lvscare; ipvsadm --delete-service -t 10.103.97.2:6443");
        both_are_there();
        retry("status finds nothing wrong", 120, || {
            lab.run("status").result()
        });
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_host_in_ubuntus_manner_joins_reboots_loses_power_and_is_reset() {
        let lab = Lab::new();
        let bundle = bundle_with_containerd_2(&lab, KUBERNETES, "");
        let (cp1, vm) = (lab.boot("cp1"), lab.boot_vm("vm", Manner::Ubuntu));
        vm.try_sh("sudo --version; ls --version; stat -fc %T /sys/fs/cgroup; cat /sys/module/apparmor/parameters/enabled")
            .success().says("sudo-rs").says("uutils").says("cgroup2fs\nY");
        vm.sh("echo 'ops ALL=(ALL) ALL' >/etc/sudoers.d/ops; echo 'ops:open sesame' | chpasswd
               printf 'DNS=10.77.0.1\\nDomains=site.example\\n' >>/etc/systemd/network/10-lab.network; networkctl reload
               ufw allow 22/tcp; ufw --force enable");
        lab.write("password", "open sesame");
        lab.inventory()
            .control_plane(&cp1)
            .worker(&vm)
            .set_host(
                &vm,
                "ssh = { user = 'ops', sudo-password.file = 'password' }",
            )
            .write();

        let refused = lab.run_with("apply --json", &bundle);
        assert_eq!(refused.exits(3).blockers(), ["reachability: cp1"]);
        refused.follow_remedies();
        lab.run_with("apply", &bundle).success();
        vm.try_sh("ipvsadm --save -n")
            .success()
            .says(&format!("-r {}:6443", cp1.ip));
        let pod = Pod::create(&cp1, "vm", BUSYBOX);
        pod.wait_until_running();
        pod.try_sh("cat /etc/resolv.conf /proc/self/attr/current")
            .says(" site.example")
            .says("(enforce)");
        drop(pod);

        vm.sh("systemctl restart systemd-networkd");
        retry("status finds nothing wrong", 120, || {
            lab.run("status").result()
        });

        let boot = || vm.sh("cat /proc/sys/kernel/random/boot_id");
        let first = boot();
        lab.run("reboot --limit vm --yes").success();
        assert_ne!(boot(), first);
        vm.power_off();
        vm.power_on();
        retry("status finds nothing wrong", 300, || {
            lab.run("status").result()
        });
        vm.try_sh("ufw status").says("Status: active");
        vm.sh("grep -q manage_etc_hosts /etc/hosts");
        vm.try_sh("journalctl -u kbundle-vip")
            .says("keeping")
            .never_says("dropping");

        lab.run("remove vm --yes").success();
        assert_eq!(vm.sh("ipvsadm --save -n; ip route show proto 107; ls -d /opt/kbundle /var/lib/kbundle 2>/dev/null || true"), "");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_control_plane_serves_a_worker_through_firewalld_with_selinux_enforcing() {
        let lab = Lab::new();
        let (cp1, w1) = (lab.boot_vm("cp1", Manner::Rhel), lab.boot("w1"));
        cp1.sh("setenforce 1");
        lab.inventory()
            .control_plane(&cp1)
            .worker(&w1)
            .set(EMULATED)
            .write();
        lab.apply(&["--yes"]).success();
        prove_cluster(&cp1, &["w1"]);
        cp1.try_sh(
            "getenforce; cat /proc/$(pgrep -xo etcd)/attr/current; nft list table inet firewalld",
        )
        .says("Enforcing")
        .says("dport 6443")
        .never_says(":init_t:");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_host_in_rhels_manner_gets_its_rules_by_consent_and_loses_them_in_a_reset() {
        let lab = Lab::new();
        let (cp1, vm) = (lab.boot("cp1"), lab.boot_vm("vm", Manner::Rhel));
        let guards =
            "for unit in firewalld fapolicyd NetworkManager; do systemctl is-active $unit; done";
        // The rules that RHEL ships, but for the one that lets root's trusted programs run anything.
        vm.sh("install -D -m 644 -t /etc/fapolicyd/rules.d /usr/share/fapolicyd/sample-rules/{10,21,30,40,41,42,70,72,90,95}-*
               systemctl enable --now fapolicyd; cp /usr/bin/true /root/true");
        let await_fapolicyd = || {
            kbundle_tests::wait_until("fapolicyd enforces", 120, || {
                !vm.try_sh("/root/true").succeeded()
            })
        };
        await_fapolicyd();
        vm.sh("setenforce 1");
        lab.inventory().control_plane(&cp1).worker(&vm).write();
        let apply = |line| lab.run_with(line, standard_bundle());
        let refused = apply("apply --json");
        refused.exits(3).says("fapolicyd");
        refused.follow_remedies();
        await_fapolicyd();
        let rules = || {
            vm.sh("find /etc/firewalld /etc/fapolicyd/rules.d -type f | sort; grep -c containerd /etc/fapolicyd/compiled.rules || true")
        };
        let before = rules();

        let unasked = apply("apply --json");
        assert_eq!(
            unasked.exits(3).says("open 10250/tcp").blockers(),
            ["consent:"]
        );
        assert_eq!(rules(), before);
        apply("apply --yes").success();
        await_fapolicyd();
        retry("status finds nothing wrong", 200, || {
            lab.run("status").result()
        });
        prove_cluster(&cp1, &["vm"]);
        let pod = Pod::create(&cp1, "vm", BUSYBOX);
        pod.wait_until_running();
        pod.try_sh("cat /proc/self/attr/current")
            .says(":container_t:s0:c");
        drop(pod);
        vm.try_sh("getenforce; cat /proc/$(pgrep -xo kube-proxy)/attr/current")
            .says("Enforcing")
            .says(":spc_t:");
        assert_eq!(vm.sh("restorecon -Rnv /etc/kbundle /etc/containerd /etc/systemd/system /etc/hosts /usr/local/bin /opt/cni /opt/kbundle/bin"), "");
        apply("apply").success().says("Nothing to do");
        assert!(
            vm.sh("nft list table inet firewalld")
                .contains("dport 10250")
        );

        lab.run("reset --confirm lab").success();
        vm.sh(guards);
        assert_eq!(rules(), before);
        kbundle_tests::wait_until("firewalld has closed the ports", 120, || {
            vm.try_sh("nft list table inet firewalld")
                .result()
                .is_ok_and(|it| !it.contains("dport 10250"))
        });
    }
}
