//! `apply` with other settings than the cluster has.

mod sweep {
    use std::fs;

    use kbundle_tests::{
        Host, Lab, kill_during, prove_cluster, retry, standard_bundle, wait_until,
    };

    use crate::upgrade::inventory_of;

    const PARTS: [&str; 6] = [
        "etcd",
        "kube-apiserver",
        "kube-controller",
        "kube-scheduler",
        "kube-proxy",
        "kubelet",
    ];

    /// The programs on `host` that `change` restarts.
    fn restarted(host: &Host, change: impl FnOnce()) -> Vec<&'static str> {
        let processes = || PARTS.map(|name| host.processes(&format!("^{name}")));
        let before = processes();
        change();
        let pairs = PARTS.into_iter().zip(before.into_iter().zip(processes()));
        pairs
            .filter(|(_, (before, after))| before != after)
            .map(|(name, _)| name)
            .collect()
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn changed_settings_restart_only_what_they_touch_and_bad_ones_are_taken_back() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1", "cp2", "cp3"]);
        let [cp1, cp2, cp3] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts);
        lab.apply(&[]).success();
        let apply = || _ = lab.apply(&["--yes"]).success();
        let config = || cp2.kubectl("get -n kube-system configmap kubeadm-config -o yaml");

        inventory.set("cluster.cert-sans = ['api.example.com']\nmerge.kube-proxy.iptables.syncPeriod = '41s'").write();
        lab.apply(&["--dry-run"])
            .success()
            .says("+  - api.example.com")
            .says("+  syncPeriod: 41s");
        assert_eq!(restarted(cp2, apply), ["kube-proxy"]);
        cp3.sh("curl -sSf --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1: https://api.example.com:6443/readyz");
        cp3.sh("grep -q 'syncPeriod: 41s' /proc/$(pgrep -x kube-proxy)/root/var/lib/kube-proxy/..data/config.conf");

        inventory
            .clone()
            .set("cluster.api-server.args.no-such-flag = '1'\nupgrade.return-timeout = '60s'")
            .write();
        let refused = || {
            _ = lab
                .apply(&["--yes"])
                .exits(1)
                .says("unknown flag: --no-such-flag")
                .says("went back");
        };
        assert_eq!(restarted(cp2, refused), [""; 0]);
        assert!(!config().contains("no-such-flag"));
        inventory
            .clone()
            .set("merge.cluster.imageRepository = 'example.com'")
            .write();
        assert_eq!(
            lab.apply(&["--json"]).exits(3).blockers(),
            ["fixed-setting:"]
        );
        inventory.write();
        lab.apply(&[]).success().says("Nothing to do");

        // With a control plane dead, the others' etcd must not stop. It catches up later.
        cp1.power_off();
        inventory
            .clone()
            .set("cluster.etcd.args.snapshot-count = '9000'\nupgrade.return-timeout = '5s'")
            .write();
        lab.apply(&["--yes", "--exclude", "cp1"])
            .exits(1)
            .says("etcd would lose its quorum");
        lab.write("site", "one");
        inventory
            .set("[cluster.scheduler]\nargs.v = '3'\nfiles = [{ from = 'site', to = '/etc/site' }]")
            .write();
        assert_eq!(
            restarted(cp2, || _ =
                lab.apply(&["--yes", "--exclude", "cp1"]).success()),
            ["kube-scheduler"]
        );
        assert!(config().contains("/etc/site"));
        cp1.power_on();
        prove_cluster(cp2, &["cp1"]);

        lab.write("site", "two");
        inventory
            .set("cluster.etcd.args.snapshot-count = '9000'")
            .write();
        apply();
        for host in &hosts {
            assert_eq!(
                host.sh("cat /proc/$(pgrep -x kube-scheduler)/root/etc/site"),
                "two"
            );
            host.sh("pgrep -f '^kube-scheduler.* --v=3'; pgrep -f '^etcd.* --snapshot-count=9000'");
        }
        lab.apply(&[]).success().says("Nothing to do");
        inventory.remove(cp3).write();
        lab.apply(&[]).success().says("the inventory lacks cp3");
        prove_cluster(cp3, &["cp1", "cp2", "cp3"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn bad_settings_whose_run_was_killed_are_taken_back_by_the_next() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1"]);
        let [cp1] = &hosts;
        let inventory = inventory_of(&lab, &hosts);
        lab.apply(&[]).success();
        let is_spoilt = || {
            cp1.sh("cat /etc/kubernetes/manifests/*")
                .contains("no-such-flag")
        };
        let spoil = |component: &str| {
            let setting = format!("cluster.{component}.args.no-such-flag = '1'");
            inventory.clone().set(&setting).write();
            kill_during(lab.apply_command(&["--yes", "--json"]), "reconfigure", 15.0);
            assert!(is_spoilt());
            inventory.write();
        };
        let assert_mended = || {
            assert!(!is_spoilt());
            let config = cp1.kubectl("get -n kube-system configmap kubeadm-config -o yaml");
            assert!(!config.contains("no-such-flag"), "{config}");
            prove_cluster(cp1, &["cp1"]);
            lab.apply(&[]).success().says("Nothing to do");
        };

        spoil("scheduler");
        retry("a dry run gives a plan", 60, || {
            lab.apply(&["--dry-run"]).result()
        });
        lab.apply(&["--yes"]).success().never_says("putting back");
        assert_mended();

        spoil("api-server");
        wait_until("the API is gone", 90, || {
            cp1.try_sh("pgrep -x kube-apiserver").result().is_err()
        });
        // None of these may touch the host, not even to rescue it.
        let mut damaged = fs::read(standard_bundle()).unwrap();
        damaged[1_000_000] ^= 1;
        lab.write("damaged.kb", damaged);
        lab.run("apply damaged.kb --yes").exits(3).says("damaged");
        let digest = format!("sha256:{}", "0".repeat(64));
        for flags in [&["--dry-run"][..], &["--yes", "--expect-plan", &digest]] {
            lab.apply(flags)
                .exits(3)
                .says("cp1: unfinished")
                .says("apply without");
        }
        lab.run("status").exits(1).says("if that run was cut off");
        assert!(is_spoilt());

        lab.apply(&["--yes"]).success().says("putting back");
        assert_mended();
    }
}
