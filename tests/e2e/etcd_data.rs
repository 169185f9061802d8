//! etcd's data and the keys to it outlast mistakes.

mod sweep {
    use kbundle_tests::{
        bundle_of, bundle_with, prove_cluster, retry, standard_bundle, wait_until,
    };
    use serde_json::json;

    use crate::scenario::{Cluster, run_all};

    fn etcd_never_starts_empty(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        cluster.kubectl("create configmap precious");
        let is_held_back = || {
            retry("the kubelet is held back", 60, || {
                cp1.try_sh(
                    "journalctl -b -u kubelet --since -10s | grep 'an empty etcd must not start'",
                )
                .result()
            });
            cp1.sh("sleep 5; test ! -e /var/lib/etcd/member; ! pgrep -x kubelet");
        };
        let returns = || {
            cp1.sh("rm -rf /var/lib/etcd; mv /var/lib/away /var/lib/etcd");
            retry("the cluster is back with its data", 120, || {
                cp1.try_kubectl("get configmap precious").result()
            });
        };
        cp1.sh("mv /var/lib/etcd /var/lib/away; pkill -9 -x etcd");
        is_held_back();
        cp1.power_off();
        cp1.power_on();
        is_held_back();
        cluster
            .apply("")
            .exits(3)
            .says("etcd's data is missing from /var/lib/etcd");
        cluster.lab.run("status").exits(1).says("cp1: etcd-data");
        returns();
        assert!(
            cp1.sh("systemctl show -p RequiresMountsFor kubelet containerd")
                .contains("/var/lib/etcd")
        );
        retry("the cluster is well", 180, || {
            cluster.lab.run("status").result()
        });
    }

    fn services_wait_for_a_mount_that_fails(cluster: &Cluster) {
        // The worker's small disk is held in memory, and would not outlast a reboot.
        let cp1 = &cluster.hosts[0];
        let reboot_after = |script: &str| {
            cp1.sh(script);
            cp1.power_off();
            cp1.power_on();
        };
        let unit = "/etc/systemd/system/var-lib-containerd.mount";
        reboot_after(&format!(
            "printf '[Mount]\\nWhat=none\\nWhere=/var/lib/containerd\\nType=no-such-type\\n' >{unit}"
        ));
        cp1.sh("systemctl is-system-running --wait || true; systemctl is-failed var-lib-containerd.mount; ! pgrep -x containerd");
        reboot_after(&format!("rm {unit}"));
        retry("the cluster is well", 180, || {
            cluster.lab.run("status").result()
        });
    }

    fn a_shared_ca_and_name_make_no_two_clusters_one(cluster: &Cluster) {
        let (lab, twin) = (&cluster.lab, cluster.lab.boot("twin"));
        lab.run("backup -o first.backup").success();
        lab.inventory()
            .control_plane(&twin)
            .set_host(&twin, "name = 'cp1'")
            .set("cluster.ca = { cert = 'site.crt', key = 'site.key' }")
            .write();
        cluster.apply("").success();
        twin.kubectl("create configmap twins-own");
        assert_eq!(
            lab.run("restore first.backup --confirm lab --json")
                .exits(3)
                .blockers(),
            ["other-cluster: cp1"]
        );
        twin.kubectl("get configmap twins-own");
        lab.inventory()
            .control_plane(&twin)
            .set_host(&twin, "name = 'cp1'")
            .worker(&cluster.hosts[1])
            .write();
        assert_eq!(
            lab.run("reset --confirm lab --json").exits(3).blockers(),
            ["other-cluster: w1"]
        );
        twin.power_off();
    }

    fn a_member_keeps_the_kubelets_reserve(cluster: &Cluster) {
        let w1 = &cluster.hosts[1];
        // That leaves room for the next bundle, but not for the reserve as well.
        w1.sh("fallocate -l $(($(stat -f -c '(%a - %b * 18 / 100) * %S' /var))) /var/filler");
        cluster
            .lab
            .run_with("stage", standard_bundle())
            .exits(3)
            .says("w1: disk")
            .says("below which the kubelet evicts pods");
        w1.sh("rm /var/filler");

        // That leaves room for a file in the store, but not for its copy as well.
        let file = cluster.lab.path("large");
        std::fs::File::create(&file)
            .unwrap()
            .set_len(300_000_000)
            .unwrap();
        let placed = format!("[[file]]\nfrom = '{}'\nto = '/var/large'\n", file.display());
        let bundle = bundle_with("1.34.0", |manifest| format!("{manifest}\n{placed}"), &[]);
        w1.sh("fallocate -l $(($(stat -f -c '(%a - %b * 15 / 100) * %S' /var) - 450000000)) /var/filler");
        cluster.lab.run_with("stage --dry-run", &bundle).success();
        cluster
            .lab
            .run_with("apply --dry-run", &bundle)
            .exits(3)
            .says("w1: disk");
        w1.sh("rm /var/filler");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn snapshots_and_a_restores_copies_count_against_the_reserve() {
        let cluster = Cluster::with(&["cp1"], &bundle_of("1.34.0"), |_, hosts, _| {
            hosts[0].shrink_disk(4000)
        });
        let (lab, cp1) = (&cluster.lab, &cluster.hosts[0]);
        // Each of these is refused, with 30 MB to spare. They give the megabytes that they need.
        let needs = |lines: &[&str]| {
            cp1.sh("fallocate -l $(($(stat -f -c '(%a - %b * 15 / 100) * %S' /var) - 30000000)) /var/filler");
            let needed = |line: &&str| -> u32 {
                let printed = lab.run(line).exits(3).says("cp1: disk").printed();
                printed
                    .split("cp1: disk")
                    .nth(1)
                    .unwrap()
                    .split_whitespace()
                    .skip_while(|it| *it != "needs")
                    .nth(1)
                    .unwrap()
                    .parse()
                    .unwrap()
            };
            let all = Vec::from_iter(lines.iter().map(needed));
            cp1.sh("rm /var/filler");
            all
        };
        let upgrade = &*format!("apply --dry-run {}", standard_bundle().display());
        let before = needs(&[upgrade])[0];
        cp1.sh("head -c 1000000 /dev/urandom >/root/bulk; for i in $(seq 50); do kubectl create configmap bulk-$i --from-file /root/bulk; done");
        lab.run("backup -o large.backup").success();
        let after = needs(&[
            upgrade,
            "backup -o refused.backup",
            "restore large.backup --dry-run",
        ]);
        assert!(
            after[0] >= before + 45 && after[1] >= 50 && after[2] >= 100,
            "{before}, then {after:?}"
        );
    }

    fn a_new_patch_is_no_edit_and_a_changed_probe_is(cluster: &Cluster) {
        let (lab, cp1) = (&cluster.lab, &cluster.hosts[0]);
        let patch = json!({"spec": {"containers": [{"name": "kube-scheduler", "resources": {"limits": {"memory": "1Gi"}}}]}});
        cp1.sh("mkdir /etc/site-patches");
        cp1.write("/etc/site-patches/kube-scheduler.json", patch.to_string());
        let mut patched = cluster.inventory.clone();
        patched
            .set("merge.init.patches.directory = '/etc/site-patches'")
            .write();
        let upgrade = || lab.run_with("apply --dry-run", standard_bundle());
        upgrade().success();

        let edit = |from: u8, to: u8| {
            cp1.sh(&format!("cd /etc/kubernetes; sed 's/failureThreshold: {from}$/failureThreshold: {to}/' manifests/kube-scheduler.yaml >new; mv new manifests/kube-scheduler.yaml"))
        };
        edit(8, 80);
        upgrade()
            .exits(3)
            .says("it changes livenessProbe")
            .never_says("limits.memory");
        edit(80, 8);
        cluster.inventory.write();
    }

    fn a_flag_added_by_hand_blocks_an_upgrade_and_is_in_the_backup(cluster: &Cluster) {
        let (lab, cp1) = (&cluster.lab, &cluster.hosts[0]);
        let key = json!({"secretbox": {"keys": [{"name": "own", "secret": "MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE="}]}});
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [{"resources": ["secrets"], "providers": [key, {"identity": {}}]}]});
        cp1.write("/etc/kubernetes/pki/own.json", config.to_string());
        let before = cp1.processes("^kube-apiserver");
        cp1.sh("cd /etc/kubernetes; sed '/--encryption-provider-config=/d; s|^    - --allow-privileged.*|&\\n    - --encryption-provider-config=/etc/kubernetes/pki/own.json|' manifests/kube-apiserver.yaml >new; mv new manifests/kube-apiserver.yaml");
        wait_until("the API server has restarted", 120, || {
            cp1.try_sh("pgrep -l ^kube-apiserver")
                .result()
                .is_ok_and(|now| now.trim() != before)
        });
        retry("the API takes a Secret", 120, || {
            cp1.try_kubectl("create secret generic own --from-literal=a=b")
                .result()
        });
        let line = r#"encryption-provider-config = "/etc/kubernetes/pki/own.json""#;
        cluster.await_problem("cp1: manifests").says(line);
        lab.run_with("apply --dry-run", standard_bundle())
            .exits(3)
            .says("[cluster.api-server.args]")
            .says(line);

        cp1.sh("mv /etc/kubernetes/pki/own.json /root");
        lab.run("backup -o lacking.backup")
            .exits(3)
            .says("it has no /etc/kubernetes/pki/own.json");
        cp1.sh("mv /root/own.json /etc/kubernetes/pki");
        lab.run("backup -o whole.backup").success();
        cp1.sh("rm /etc/kubernetes/pki/own.json; mkdir /var/lib/kubelet/site; echo mine | tee /var/lib/kubelet/site/rows /var/lib/etcd/notes");
        cluster
            .inventory
            .clone()
            .set("upgrade.return-timeout = '5m'")
            .write();
        lab.run("restore whole.backup --confirm lab").success();
        assert_eq!(
            cp1.kubectl("get secret own -o 'jsonpath={.data.a}'"),
            "Yg=="
        );
        cp1.sh("grep -q mine /var/lib/kubelet/site/rows; grep -q mine /var/lib/etcd/notes");

        let backups = "cd /var/lib/kbundle/store-v1/backups";
        let first = retry("it has backed up", 90, || {
            cp1.try_sh(&format!("{backups}; ls lab_cp1_*")).result()
        });
        let id = first.split(['_', '.']).nth(3).unwrap();
        cp1.sh(&format!(
            "{backups}; touch lab_cp1_2020010{{1,2,3}}T000000Z_{id}_1_before-v1.backup own.backup"
        ));
        cluster
            .inventory
            .clone()
            .set(&format!(
                "upgrade.return-timeout = '5m'\ncluster.api-server.args.{line}"
            ))
            .write();
        lab.run_with("apply --yes", standard_bundle()).success();
        assert_eq!(
            cp1.kubectl("get secret own -o 'jsonpath={.data.a}'"),
            "Yg=="
        );
        assert_eq!(
            cp1.sh(&format!(
                "{backups}; ls *_before-* own.* | cut -c-16 | sed '3s/.*/new/' | xargs"
            )),
            "lab_cp1_20200102 lab_cp1_20200103 new own.backup"
        );
        prove_cluster(cp1, &["cp1", "w1"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn etcds_data_and_keys_survive() {
        let start = || {
            Cluster::with(
                &["cp1", "w1"],
                &bundle_of("1.34.0"),
                |lab, hosts, inventory| {
                    lab.certificate_authority("site", None);
                    inventory.set("cluster.ca = { cert = 'site.crt', key = 'site.key' }");

                    hosts[1].shrink_disk(3000);
                },
            )
        };
        run_all(
            start,
            &[
                ("the disk's reserve", a_member_keeps_the_kubelets_reserve),
                ("a failed mount", services_wait_for_a_mount_that_fails),
                ("a shared CA", a_shared_ca_and_name_make_no_two_clusters_one),
                ("an empty etcd", etcd_never_starts_empty),
                (
                    "a patch and a probe",
                    a_new_patch_is_no_edit_and_a_changed_probe_is,
                ),
                (
                    "a hand-edited manifest",
                    a_flag_added_by_hand_blocks_an_upgrade_and_is_in_the_backup,
                ),
            ],
        );
    }
}
