//! `remove`, `reset`, `backup` and `restore`.

use kbundle_tests::{Host, Lab, prove_cluster, retry, standard_bundle};

use crate::upgrade::inventory_of;

/// All that a node adds to a kernel's network, and what runs or is mounted.
const STATE: &str = "ip -o address | cut -d' ' -f2-7 | sort; ip route show table all | sort; ip rule; nft --stateless list ruleset
    findmnt -rn -o TARGET | sort; ip netns; sysctl net.ipv4.ip_forward
    pgrep -l 'kube|etcd|containerd|coredns|pause|kbundle' || true
    systemctl list-unit-files --no-legend | sort; cat /etc/hosts /etc/passwd /etc/group /etc/sub?id";

fn members(control_plane: &Host) -> String {
    let pki = "/etc/kubernetes/pki/etcd";
    control_plane.sh(&format!(
        r#"curl -sSf --cacert {pki}/ca.crt --cert {pki}/peer.crt --key {pki}/peer.key -d '{{}}' https://127.0.0.1:2379/v3/cluster/member/list |
           grep -o '"name":"[^"]*' | cut -c9- | sort | xargs"#
    ))
}

fn vip_leads_to(worker: &Host, control_plane: &Host) -> bool {
    worker
        .sh("nft list ruleset | sed -n '/^table .* kbundle/,/^}/p' | grep dnat")
        .contains(&control_plane.ip.to_string())
}

mod sweep {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn reset_leaves_nothing_of_kbundles_and_a_fresh_apply_works() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        inventory_of(&lab, &hosts)
            .set("cluster.profile = 'cis'")
            .write();
        for host in &hosts {
            host.write("/opt/cni/bin/theirs", "");
            host.write("/usr/local/bin/kubeadm", "theirs");
            host.sh("nft add table ip theirs; ip route add 192.0.2.0/24 dev eth0; for chain in INPUT FORWARD OUTPUT; do iptables -A $chain -s 192.0.2.1 -j DROP; done");
            // The kernel adds this route a second or two after boot, when it has found no duplicate of the address.
            retry("the link-local route", 30, || {
                host.try_sh("! grep -qx 0 /proc/sys/net/ipv6/conf/eth0/disable_ipv6 || ip -6 route show table local | grep 'local fe80.* eth0'").result()
            });
        }
        // A first login leaves traces of its own.
        lab.apply(&["--dry-run"]).success();
        let before = hosts.each_ref().map(|host| (host.files(), host.sh(STATE)));
        lab.apply(&[]).success();
        prove_cluster(cp1, &["cp1", "w1"]);

        // That is from the test's own kubectl.
        cp1.sh("rm -r /root/.kube/cache");
        lab.run("reset --confirm other").exits(3).says("lab");
        lab.run_twice("reset --confirm lab", "reset", 0.3).success();
        for (host, (files, state)) in hosts.iter().zip(before) {
            let after = host.sh(STATE);
            let differing = |one: &str, other: &str| {
                one.lines()
                    .filter(|line| !other.lines().any(|it| it == *line))
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            assert_eq!(
                (differing(&after, &state), differing(&state, &after)),
                Default::default(),
                "new and lost on {}",
                host.name
            );
            // These were rewritten, and hold what they did. `useradd` keeps copies that end in a dash.
            let rewritten = [
                "/etc/hosts",
                "/etc/passwd",
                "/etc/group",
                "/etc/shadow",
                "/etc/gshadow",
                "/etc/subgid",
                "/etc/subuid",
                "/usr/local/bin/kubeadm",
            ];
            let mut changes = host.files().changes_since(&files);
            changes.retain(|change| {
                !rewritten
                    .iter()
                    .any(|path| change.trim_end_matches('-') == format!("changed {path}"))
            });
            assert_eq!(changes, [""; 0], "on {}", host.name);
            assert_eq!(host.sh("cat /usr/local/bin/kubeadm"), "theirs");
        }
        lab.apply(&[]).success();
        prove_cluster(cp1, &["cp1", "w1"]);

        lab.run("remove cp1 --yes")
            .exits(3)
            .says("last-control-plane");
        lab.run("remove w1").exits(3).says("--yes");
        lab.run("remove w1 --yes").success();
        assert_eq!(cp1.kubectl("get nodes -o name"), "node/cp1");
        w1.sh("test ! -e /var/lib/kbundle; test ! -e /etc/kubernetes");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_first_control_plane_is_destroyed_removed_and_replaced() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1", "cp2", "cp3", "w1"]);
        let [cp1, cp2, cp3, w1] = &hosts;
        inventory_of(&lab, &hosts);
        lab.apply(&[]).success();

        cp1.power_off();
        lab.run("remove cp2 --yes").exits(3).says("quorum");
        lab.run("remove cp1 --yes")
            .success()
            .says("was not reached");
        assert_eq!(members(cp2), "cp2 cp3");
        assert!(!cp2.kubectl("get nodes -o name").contains("cp1"));
        assert!(
            !w1.sh("systemctl cat kbundle-vip")
                .contains(&cp1.ip.to_string())
        );

        lab.reinstall(cp1);
        lab.apply(&[]).success();
        assert_eq!(members(cp1), "cp1 cp2 cp3");
        retry("the VIP leads to it", 30, || {
            vip_leads_to(w1, cp1).then_some(()).ok_or("not yet")
        });

        lab.run("reset --confirm lab --limit cp2,cp3")
            .exits(3)
            .says("quorum");
        lab.run_twice("remove cp3 --yes", "reset", 0.5).success();
        assert_eq!(members(cp1), "cp1 cp2");
        assert!(!vip_leads_to(w1, cp3));
        cp3.sh("test ! -e /var/lib/etcd; ! pgrep 'etcd|kube'");
        prove_cluster(cp1, &["cp1", "cp2", "w1"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn wiped_control_planes_are_restored_and_so_is_a_lost_quorum() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1", "cp2", "cp3", "w1", "w2"]);
        let [cp1, cp2, cp3, ..] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts);
        inventory.set("cluster.profile = 'cis'").write();
        lab.apply(&[]).success();
        cp1.kubectl("create secret generic kept --from-literal word=swordfish");
        cp1.power_off();
        lab.run("backup -o lab.backup").success();
        assert_eq!(
            lab.path("lab.backup")
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );
        cp2.kubectl("create secret generic later");

        let assert_restored = |control_plane: &Host, nodes: &[&str]| {
            assert_eq!(
                control_plane.kubectl("get secret kept -o 'jsonpath={.data.word}' | base64 -d"),
                "swordfish"
            );
            assert_eq!(control_plane.kubectl("get secrets -o name"), "secret/kept");
            control_plane.sh(
                "grep -rqa k8s:enc:secretbox /var/lib/etcd; ! grep -rqa swordfish /var/lib/etcd",
            );
            control_plane.kubectl("wait --for condition=Ready nodes --all --timeout 60s");
            prove_cluster(control_plane, nodes);
            retry("status finds nothing wrong", 60, || {
                lab.run("status").result()
            });
            lab.apply(&[]).success().says("Nothing to do");
        };
        [cp1, cp2, cp3]
            .into_iter()
            .for_each(|host| lab.reinstall(host));
        lab.run("restore lab.backup --confirm lab")
            .exits(3)
            .says("bundle");
        lab.run_with(
            "restore lab.backup --confirm lab --bundle",
            standard_bundle(),
        )
        .success();
        assert_eq!(members(cp1), "cp1 cp2 cp3");
        assert_restored(cp3, &["cp1", "cp2", "cp3", "w1", "w2"]);

        // Two are lost for good, and the one that is left has the bundle.
        cp2.kubectl("create secret generic later");
        [cp1, cp3].into_iter().for_each(Host::power_off);
        inventory.remove(cp1).remove(cp3).write();
        lab.run_twice("restore lab.backup --confirm lab", "init", 3.0)
            .success();
        assert_eq!(members(cp2), "cp2");
        assert_restored(cp2, &["cp2", "w1", "w2"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_backup_is_restored_on_a_machine_of_another_name_and_address() {
        let lab = Lab::new();
        let [cp1, w1, cp9] = lab.boot_all(["cp1", "w1", "cp9"]);
        inventory_of(&lab, &[cp1.clone(), w1.clone()]);
        lab.apply(&[]).success();
        lab.run("backup -o lab.backup").success();
        cp1.power_off();
        inventory_of(&lab, &[cp9.clone(), w1]);

        let mut damaged = std::fs::read(lab.path("lab.backup")).unwrap();
        let middle = damaged.len() / 2;
        damaged[middle] ^= 1;
        lab.write("damaged.backup", damaged);
        lab.run_with(
            "restore damaged.backup --confirm lab --bundle",
            standard_bundle(),
        )
        .exits(3);
        cp9.sh("test ! -e /var/lib/kbundle");

        lab.run_with(
            "restore lab.backup --confirm lab --bundle",
            standard_bundle(),
        )
        .success();
        assert_eq!(cp9.kubectl("get nodes -o name | xargs"), "node/cp9 node/w1");
        prove_cluster(&cp9, &["cp9", "w1"]);
    }
}
