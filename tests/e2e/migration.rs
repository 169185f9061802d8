//! A cluster that the first release built.

mod sweep {
    use std::fs;

    use kbundle_tests::{Lab, Run, Vendor, first_release, prove_cluster};

    use crate::{safeguards::a_stranger_reaches_a_pod, upgrade::inventory_of};

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn it_takes_on_the_safeguards_without_a_restart() {
        let (released, vendor, lab) = (
            first_release(),
            Vendor::start(&["iptables", "nftables"]),
            Lab::new(),
        );
        let build = |objects: &str, output: &str| {
            let map = |name: &str| {
                format!(
                    "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{set: it}}}}\n"
                )
            };
            fs::write(
                vendor.path("plain.yaml"),
                objects.split(' ').map(map).collect::<String>(),
            )
            .unwrap();
            fs::write(
                vendor.path("site.toml"),
                "[[addon]]\nname = 'plain'\nmanifests = 'plain.yaml'\n",
            )
            .unwrap();
            // The first release reads only its own bundles.
            let mut build = vendor.build_command("");
            let mut own = std::process::Command::new(&released);
            own.args(build.args(["-o", output]).get_args()).envs(
                build
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            );
            own.current_dir(vendor.path("")).run().success();
            vendor.path(output)
        };
        let (first, second) = (build("stays own theirs", "1.kb"), build("stays", "2.kb"));
        let hosts = lab.boot_all(["cp1", "w1", "w2"]);
        let [cp1, w1, w2] = &hosts;
        let old = |line: &str| _ = lab.command(&released).args(line.split(' ')).run().success();
        // From one host, so that CoreDNS is not spread.
        let mut inventory = inventory_of(&lab, &hosts[..1]);
        old(&format!("apply {}", second.display()));
        cp1.kubectl("create configmap theirs --from-literal=their=own");
        inventory.worker(w1).write();
        old(&format!("apply --yes {}", first.display()));
        old("backup -o old.backup");
        assert!(a_stranger_reaches_a_pod(&lab, cp1));

        let lives =
            || [cp1, w1].map(|host| host.processes("^(kubelet|containerd|kube-.*|etcd|coredns)$"));
        let before = lives();
        lab.run("status")
            .says("Secrets are not encrypted at rest")
            .never_says("probe")
            .never_says("manifests");
        inventory.worker(w2).write();
        // The others have the first release's agent, which learns no routes.
        lab.run_with("apply --limit w2", &first)
            .success()
            .says("w2 is not proven");
        assert_eq!(cp1.node_field("w2", ".spec.unschedulable"), "true");
        lab.run("remove w2 --yes").success();
        lab.run_with("apply", &first)
            .success()
            .says("Left for a later run: spread CoreDNS");
        assert_eq!(lives(), before);
        assert!(!a_stranger_reaches_a_pod(&lab, cp1));
        cp1.sh("test -e /etc/kbundle/etcd-database; systemctl show -p ExecStartPre kubelet | grep etcd-database");
        cp1.kubectl("get -n kube-system poddisruptionbudget kbundle-coredns");
        crate::pulling::run_always(cp1, "w1", &[kbundle_tests::BUSYBOX]);
        prove_cluster(cp1, &["cp1", "w1", "w2"]);

        lab.run_with("apply --yes", &first)
            .success()
            .never_says("Left for");
        let places = cp1.kubectl("get pods -n kube-system -l k8s-app=kube-dns -o 'jsonpath={..nodeName}' | xargs -n1 | sort -u | wc -l");
        assert_ne!(places, "1");
        lab.run_with("apply", &first)
            .success()
            .says("Nothing to do");
        lab.run("status").success();

        lab.run_with("apply --yes --repair", &first).success();
        lab.run_with("apply --yes", &second).success();
        assert_eq!(
            cp1.kubectl("get configmap own theirs --ignore-not-found -o 'jsonpath={..data.their} {..data.set}'"), "own it"
        );
        cp1.try_kubectl("get configmap own").exits(1);

        cp1.kubectl("create secret generic plain --from-literal word=swordfish");
        let has_plain_text = || {
            cp1.try_sh("grep -qa swordfish /var/lib/etcd/member/snap/db")
                .succeeded()
        };
        kbundle_tests::wait_until("etcd has it in the clear", 10, has_plain_text);
        lab.run("rotate secrets-key --yes").success();
        assert!(!has_plain_text());
        assert_eq!(crate::years::word_of(cp1, "plain"), "swordfish");
        lab.run_with("apply", &second)
            .success()
            .says("Nothing to do");
        kbundle_tests::retry("it backs itself up", 120, || {
            cp1.try_sh("ls /var/lib/kbundle/store-v1/backups/lab_cp1_*")
                .result()
        });
        lab.run("status").success().never_says("not encrypted");
        crate::unattended::shorten_certificates(cp1, "2400h");
        kbundle_tests::retry("it renews its certificates", 180, || {
            cp1.try_sh("journalctl -u kbundle-maintenance | grep 'renewed the'")
                .result()
        });

        lab.run("restore old.backup --confirm lab").success();
        cp1.kubectl("get configmap own");
        prove_cluster(cp1, &["cp1", "w1", "w2"]);
    }
}
