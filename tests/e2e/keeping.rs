//! kbundle deletes only what is its own, says so first, and loses no data or service by default.

use kbundle_tests::{Host, Inventory, Lab};

/// `inventory` has both workers.
pub fn swapped_addresses_stop_every_command(
    lab: &Lab,
    inventory: &Inventory,
    [one, other]: [&Host; 2],
) {
    let at = |host: &Host| format!("address = '{}'", host.ip);
    inventory
        .clone()
        .set_host(one, &at(other))
        .set_host(other, &at(one))
        .write();
    for line in [
        format!("reset --confirm lab --limit {}", one.name),
        format!("remove {} --yes", one.name),
    ] {
        lab.run(&line).exits(3).says(&format!(
            "is in the cluster as {}, not {}",
            other.name, one.name
        ));
    }
    other.sh("systemctl is-active kubelet");
    inventory.write();
}

mod sweep {
    use std::fs;

    use kbundle_tests::{BUSYBOX, KUBERNETES, Pod, Run, bundle_with, standard_bundle};
    use serde_json::json;

    use super::*;
    use crate::scenario::{Cluster, run_all};

    /// Another runc, so that every node is switched without a new Kubernetes.
    fn with_other_runc(cluster: &Cluster) -> std::path::PathBuf {
        let runc = cluster.lab.path("runc");
        let original = cluster.hosts[0]
            .command("cat")
            .arg("/usr/local/bin/runc")
            .output()
            .unwrap()
            .stdout;
        fs::write(&runc, [&original[..], b"more"].concat()).unwrap();
        bundle_with(
            KUBERNETES,
            |manifest| {
                format!(
                    "{manifest}\n[sources.runc]\nfrom = 'file:{}'\n",
                    runc.display()
                )
            },
            &[],
        )
    }

    fn contradicting_settings_are_refused(cluster: &Cluster) {
        let cases = [
            (
                "cluster.etcd.args.data-dir = '/data/etcd'",
                "etcd's --data-dir",
            ),
            (
                "cluster.etcd.args.wal-dir = '/data/wal'",
                "inside the container",
            ),
            (
                "merge.cluster.etcd.local.extraEnvs = [{ name = 'ETCD_WAL_DIR', value = '/wal' }]",
                "inside the container",
            ),
            (
                "cluster.api-server.args.etcd-prefix = '/other'",
                "data would not follow",
            ),
            (
                "merge.cluster.apiServer.extraArgs = [{ name = 'audit-log-path', value = '/audit.log' }]",
                "inside the container",
            ),
            (
                "cluster.controller-manager.args.cluster-cidr = '10.1.0.0/16'",
                "cluster.pod-cidr",
            ),
            ("defaults.kubelet-args.root-dir = '/other'", "dirs.kubelet"),
            ("merge.kube-proxy.mode = 'nftables'", "cluster.kube-proxy"),
            (
                "merge.containerd.state = '/run/other'",
                "merge.containerd.state",
            ),
        ];
        for (setting, says) in cases {
            cluster
                .run_with_settings(setting, |it| it.apply("--dry-run"))
                .exits(3)
                .says("fixed-setting")
                .says(says);
        }
    }

    fn a_members_directories_cannot_move(cluster: &Cluster) {
        for setting in [
            "defaults.dirs.containerd",
            "defaults.dirs.kubelet",
            "defaults.dirs.store",
            "merge.containerd.root",
        ] {
            let moved = format!("{setting} = '/var/moved'");
            cluster
                .run_with_settings(&moved, |it| it.apply("--yes"))
                .exits(3)
                .says("moves it to /var/moved");
            cluster
                .run_with_settings(&moved, |it| it.lab.run("reset --confirm lab"))
                .exits(3);
        }
    }

    fn another_name_or_a_lower_version_needs_consent(cluster: &Cluster) {
        for (from, to, says) in [
            (r#""lab""#, r#""other""#, "another name"),
            (r#""1.0.0""#, r#""0.9.0""#, "a higher version"),
        ] {
            let bundle = bundle_with(KUBERNETES, |manifest| manifest.replacen(from, to, 1), &[]);
            let plan = cluster.lab.run_with("apply --dry-run", &bundle).text();
            assert!(
                plan.starts_with("Runs now: lab 1.0.0 (") && plan.contains("\nTo come:  "),
                "{plan}"
            );
            cluster
                .lab
                .run_with("apply", &bundle)
                .exits(3)
                .says("consent")
                .says(says);
        }
    }

    fn a_cluster_that_has_seen_a_signer_requires_one(cluster: &Cluster) {
        let lab = &cluster.lab;
        let sh = |script: &str| {
            lab.command("sh")
                .args(["-ec", script])
                .run()
                .success()
                .text()
        };
        sh(
            "for key in release other; do ssh-keygen -q -t ed25519 -N '' -f $key; done; echo \"release $(cat release.pub)\" >signers",
        );
        let later = bundle_with(
            KUBERNETES,
            |manifest| manifest.replacen("1.0.0", "1.0.1", 1),
            &[],
        );
        sh(&format!(
            "cp {} first.kb; cp {} later.kb",
            standard_bundle().display(),
            later.display()
        ));
        lab.run("sign first.kb --key release").success();
        lab.run("apply first.kb --signers signers").success();
        lab.run("apply later.kb --yes")
            .exits(3)
            .says("takes only signed bundles");
        lab.run("stage later.kb")
            .exits(3)
            .says("takes only signed bundles");
        lab.run("sign later.kb --key other").success();
        lab.run("apply later.kb --yes")
            .exits(3)
            .says("not signed by anyone in the cluster's list of signers");
        lab.run("sign later.kb --key release").success();
        lab.run("apply later.kb --dry-run").success();
    }

    fn fewest_ready_during(cluster: &Cluster, bundle: &std::path::Path, deployment: &str) -> u32 {
        let mut apply = cluster
            .lab
            .kbundle_command(["apply", "--yes"])
            .arg(bundle)
            .start();
        let mut fewest = u32::MAX;
        while apply.is_running() {
            let read =
                format!("get deployment {deployment} -o 'jsonpath={{.status.readyReplicas}}'");
            if let Ok(ready) = cluster.hosts[0].try_kubectl(&read).result() {
                fewest = fewest.min(ready.trim().parse().unwrap_or(0));
            }
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
        apply.wait().success();
        fewest
    }

    fn nodes_of_one_batch_take_turns_with_an_owner(cluster: &Cluster) {
        let slow = json!({"readinessProbe": {"exec": {"command": ["true"]}, "initialDelaySeconds": 4, "periodSeconds": 1}});
        let anywhere =
            json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"});
        let apart = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": "pair"}}});
        cluster.kubectl("cordon cp1");
        cluster.deploy(
            "pair",
            2,
            json!({"tolerations": [anywhere], "topologySpreadConstraints": [apart]}),
            slow,
        );
        cluster.await_deployment("pair");
        cluster.kubectl("uncordon cp1");
        let places = cluster.kubectl("get pods -l app=pair -o 'jsonpath={..nodeName}'");
        assert!(places.contains("w1") && places.contains("w2"));
        cluster.inventory.clone().set("upgrade.batch = 2").write();
        assert_eq!(
            fewest_ready_during(cluster, &with_other_runc(cluster), "pair"),
            1
        );
        cluster.kubectl("delete deployment pair");
        cluster.apply("--yes").success();
    }

    fn replicas_leave_one_at_a_time_and_losses_are_named(cluster: &Cluster) {
        let (cp1, bundle) = (&cluster.hosts[0], with_other_runc(cluster));
        cluster.kubectl("cordon w2");
        let slow = json!({"readinessProbe": {"exec": {"command": ["true"]}, "initialDelaySeconds": 4, "periodSeconds": 1}});
        cluster.deploy(
            "web",
            3,
            json!({"volumes": [{"name": "cache", "emptyDir": {}}]}),
            slow,
        );
        cluster.deploy(
            "pinned",
            1,
            json!({"nodeSelector": {"kubernetes.io/hostname": "w1"}}),
            json!({}),
        );
        let greedy = json!({"resources": {"requests": {"cpu": format!("{}m", 600 * cp1.node_field("w1", ".status.allocatable.cpu").parse::<u32>().unwrap())}}});
        cluster.deploy("large", 1, json!({}), greedy.clone());
        ["web", "pinned", "large"]
            .iter()
            .for_each(|name| cluster.await_deployment(name));
        cluster.kubectl("uncordon w2");
        cluster.deploy("filler", 1, json!({}), greedy);
        cluster.await_deployment("filler");
        let bare = Pod::create(cp1, "w1", BUSYBOX);
        bare.wait_until_running();
        // Its controller makes no other, and the drain must not wait for one.
        let owner = json!({"apiVersion": "example.com/v1", "kind": "Workflow", "name": "once", "uid": "1", "controller": true});
        let container = json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "3600"]});
        cluster.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "once", "ownerReferences": [owner]},
"spec": {"nodeName": "w1", "terminationGracePeriodSeconds": 0, "containers": [container]}}));
        cluster.kubectl("wait --for condition=Ready pod/once");
        let pinned = || cluster.kubectl("get pods -l 'app in (pinned, large)' -o name");
        let before = pinned();
        cluster
            .lab
            .run_with("apply --dry-run", &bundle)
            .success()
            .says(&format!("end default/{}", bare.name))
            .says("delete the emptyDir data of default/web-")
            .says("leave default/pinned-")
            .says("leave default/large-");

        assert_eq!(
            (fewest_ready_during(cluster, &bundle, "web"), pinned()),
            (2, before)
        );
        assert_eq!(cluster.kubectl("get pod once --ignore-not-found"), "");
        cluster.kubectl("get -n kube-system poddisruptionbudget kbundle-coredns");
        cluster.kubectl("delete deployment web pinned large filler");

        // With the other worker away, nothing can take the pods.
        cluster.kubectl("cordon w2");
        let pod = Pod::create(cp1, "w1", BUSYBOX);
        pod.wait_until_running();
        cluster
            .apply("--dry-run")
            .success()
            .says("leave its pods running");
        cluster.apply("--yes").success();
        pod.try_sh("true").success();
        cluster.kubectl("uncordon w2");
    }

    fn remove_refuses_local_volumes_and_cleans_only_its_own(cluster: &Cluster) {
        let (lab, own) = (&cluster.lab, cluster.lab.boot("own"));
        cluster
            .inventory
            .clone()
            .worker(&own)
            .set_host(&own, "dirs.kubelet = '/var/data'")
            .write();
        cluster.apply("").success();
        own.sh("mkdir /var/data/empty");
        let theirs = "/var/data/pv/rows /var/data/checkpoints/model /var/data/pki/site.crt /var/lib/kubelet/notes /var/log/pods/notes /var/log/kubernetes/site.log \
            /etc/cni/net.d/87-podman.conflist /etc/kubernetes/tmp/notes /etc/kubernetes/manifests/.site /etc/kubernetes/pki/site.crt \
            /opt/kbundle/edge.backup /opt/kbundle/bin/kbundle /var/lib/kbundle/backups/one";
        own.sh(&format!(
            "for file in {theirs}; do mkdir -p $(dirname $file); echo mine >$file; done"
        ));
        own.sh("mkdir /var/lib/kubelet/mounted; mount -t tmpfs site /var/lib/kubelet/mounted; echo mine >/var/lib/kubelet/mounted/file");
        let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["own"]}]});
        cluster.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "rows"}, "spec": {
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/var/data/pv"},
            "claimRef": {"namespace": "default", "name": "db"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }}));
        lab.run("remove own --yes")
            .exits(3)
            .says("the volume rows of the claim default/db");
        lab.run("remove own --abandon-volumes --dry-run")
            .success()
            .says("abandon the volume rows")
            .says("/var/data/pods");
        cluster
            .kubectl(r#"patch pv rows -p '{"spec": {"claimRef": {"uid": "of-a-deleted-claim"}}}'"#);
        cluster.kubectl("wait --timeout 60s --for 'jsonpath={.status.phase}=Released' pv/rows");
        lab.run("remove own --dry-run").success();
        lab.run("remove own --abandon-volumes --yes").success();
        own.sh(&format!(
            "for file in {theirs} /var/lib/kubelet/mounted/file; do grep -q mine $file; done"
        ));
        assert_eq!(
            own.sh("ls /var/data /var/lib/kubelet | xargs; ! pgrep -x 'pause|kube-proxy'"),
            "/var/data: checkpoints empty pki pv /var/lib/kubelet: mounted notes"
        );
        own.power_off();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn mistakes_are_refused_and_drains_keep_service() {
        run_all(
            || Cluster::of(&["cp1", "w1", "w2"]),
            &[
                ("contradicting settings", contradicting_settings_are_refused),
                ("moved directories", a_members_directories_cannot_move),
                ("swapped addresses", |it| {
                    swapped_addresses_stop_every_command(
                        &it.lab,
                        &it.inventory,
                        [&it.hosts[1], &it.hosts[2]],
                    )
                }),
                (
                    "another bundle",
                    another_name_or_a_lower_version_needs_consent,
                ),
                ("drains", replicas_leave_one_at_a_time_and_losses_are_named),
                (
                    "a batch of drains",
                    nodes_of_one_batch_take_turns_with_an_owner,
                ),
                (
                    "cleaning",
                    remove_refuses_local_volumes_and_cleans_only_its_own,
                ),
                ("signers", a_cluster_that_has_seen_a_signer_requires_one),
            ],
        );
    }
}
