//! The operator's regular jobs: patching hosts, giving people access, and feeding the site's monitoring.

mod sweep {
    use kbundle_tests::{BUSYBOX, Host, Lab, Output, Run, Traffic, prove_cluster, retry};
    use serde_json::json;

    use crate::{
        scenario::try_create,
        site_release::object,
        upgrade::{cordoned, inventory_of},
    };

    const NODES: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];

    fn reboot(lab: &Lab, hosts: &[Host], arguments: &str) -> Output {
        lab.run_rebooting(hosts, &format!("reboot {arguments}"))
    }

    fn boots(hosts: &[Host]) -> Vec<String> {
        hosts
            .iter()
            .map(|it| it.sh("cat /proc/sys/kernel/random/boot_id"))
            .collect()
    }

    fn rebooted<'a>(hosts: &'a [Host], before: &[String]) -> Vec<&'a str> {
        let pairs = hosts.iter().zip(boots(hosts)).zip(before);
        pairs
            .filter(|((_, now), before)| now != *before)
            .map(|((host, _), _)| &*host.name)
            .collect()
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn five_hosts_are_patched_and_rebooted_and_no_request_is_lost() {
        let lab = Lab::new();
        let hosts = lab.boot_all(NODES);
        let [cp1, _, _, w1, w2] = &hosts;
        let mut inventory = inventory_of(&lab, &hosts);
        lab.apply(&[]).success();
        cp1.kubectl("cordon cp3");
        lab.write("hook", "echo $KBUNDLE_HOOK >>/root/log");
        lab.write(
            "patch.sh",
            "set -e\r\ntest ! -e /root/broken\r\necho patched $KBUNDLE_NODE >>/root/log\r\n",
        );
        inventory.set("[upgrade]\nbefore-drain = { script = 'hook', on = 'node' }\nafter-return = { script = 'hook', on = 'node' }").write();

        let (traffic, first) = (Traffic::start(cp1, w2), boots(&hosts));
        lab.run("reboot --if-needed")
            .success()
            .says("Nothing to do");
        lab.run("reboot --run patch.sh").exits(3).says("--yes");
        w1.sh("touch /root/broken");
        reboot(&lab, &hosts, "--run patch.sh --yes")
            .exits(1)
            .says("w1: script");
        assert_eq!(rebooted(&hosts, &first), ["cp1", "cp2", "cp3"]);
        assert_eq!(cordoned(cp1), "cp3 w1");
        lab.run("status").exits(1).says("w1");
        w1.sh("rm /root/broken");
        let second = boots(&hosts);
        reboot(&lab, &hosts, "--run patch.sh --yes --exclude w2").success();
        assert_eq!(rebooted(&hosts, &second), ["w1"]);
        traffic.assert_nothing_was_lost();
        assert_eq!(
            cp1.sh("cat /root/log"),
            "before-drain\npatched cp1\nafter-return"
        );

        // The client ran on this one, so it has its turn with the client on the other.
        w2.sh("touch /run/reboot-required");
        let (traffic, third) = (Traffic::start(cp1, w1), boots(&hosts));
        reboot(&lab, &hosts, "--if-needed --yes")
            .success()
            .says("Rebooted w2");
        traffic.assert_nothing_was_lost();
        assert_eq!(rebooted(&hosts, &third), ["w2"]);
        assert_eq!(cordoned(cp1), "cp3");
        prove_cluster(cp1, &NODES);
        lab.run("status").success();

        // A host that takes the order and stays up has not rebooted.
        w1.sh("printf '#!/bin/sh\\n[ \"$1\" = reboot ] || exec /bin/systemctl \"$@\"' >/usr/local/sbin/systemctl; chmod +x /usr/local/sbin/systemctl");
        reboot(&lab, &hosts, "--limit worker --timeout 5s --yes")
            .exits(1)
            .says("it has not gone down");
        assert_eq!(rebooted(&hosts, &third), ["w2"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn people_get_roles_that_end_and_monitoring_gets_metrics() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1"]);
        let cp1 = &hosts[0];
        let mut inventory = inventory_of(&lab, &hosts);
        inventory.set("merge.cluster.caCertificateValidityPeriod = '4800h'\nmerge.cluster.certificateValidityPeriod = '2400h'").write();
        lab.apply(&[]).success();
        let fetch = |file: &str, arguments: &str| {
            cp1.write(
                &format!("/root/{file}"),
                lab.run(&format!("kubeconfig {arguments}")).text(),
            );
        };
        let ask = |file: &str, question: &str| {
            cp1.try_sh(&format!("kubectl --kubeconfig /root/{file} {question}"))
        };
        let may = |file: &str, deed: &str, answer: &str| {
            retry(&format!("{file}, {deed}: {answer}"), 10, || {
                let said = ask(file, &format!("auth can-i {deed}")).stdout;
                if said.trim() == answer {
                    Ok(())
                } else {
                    Err(said)
                }
            });
        };

        fetch("admin", "--ttl 1000d");
        may("admin", "delete nodes", "yes");
        let key = |file| cp1.sh(&format!("awk '/client-key-data/ {{print $2}}' {file}"));
        assert_ne!(key("/root/admin"), key("/etc/kubernetes/admin.conf"));
        lab.run("kubeconfig --ttl 1000d")
            .says("sooner than --ttl says");

        lab.run("kubeconfig --user ada --role view --dry-run")
            .success()
            .says("give ada the role view")
            .never_says("client-key");
        fetch("nobody", "--user ada");
        fetch("view", "--user ada --role view --ttl 1h");
        fetch("again", "--user ada --role view");
        ask("nobody", "auth whoami").success().says("ada");
        may("view", "list pods", "yes");
        may("view", "create pods", "no");
        may("nobody", "list pods", "no");
        let lasts = |file: &str, minutes: u32| {
            let certificate =
                format!("awk '/client-certificate-data/ {{print $2}}' /root/{file} | base64 -d");
            lab.write("certificate", cp1.sh(&certificate));
            let check = [
                "x509",
                "-in",
                "certificate",
                "-checkend",
                &(minutes * 60).to_string(),
            ];
            lab.command("openssl").args(check).run().result().is_ok()
        };
        assert_eq!(
            [
                lasts("view", 50),
                lasts("view", 65),
                lasts("again", 470),
                lasts("again", 485)
            ],
            [true, false, true, false]
        );

        lab.run("kubeconfig --user ada --role edit")
            .exits(3)
            .says("take the role view from ada");
        lab.run("kubeconfig --user ada --role edit --yes -o hosts.toml")
            .exits(3);
        cp1.kubectl("get clusterrolebinding kbundle:user:ada -o yaml | grep 'name: view'");
        fetch("edit", "--user ada --role edit --yes");
        may("edit", "create pods", "yes");
        may("view", "list pods", "no");
        lab.run("kubeconfig --user adda --revoke")
            .exits(3)
            .says("[ada]");
        lab.run("kubeconfig --user ada --revoke").success();
        may("edit", "list pods", "no");
        // A lost kubeconfig does not come back to life with the next.
        fetch("new", "--user ada --role edit");
        may("new", "create pods", "yes");
        may("edit", "list pods", "no");
        cp1.kubectl("create rolebinding theirs --clusterrole view --user ada");
        let group = cp1
            .kubectl("get clusterrolebinding kbundle:user:ada -o 'jsonpath={.subjects[0].name}'");
        cp1.kubectl(&format!(
            "create rolebinding copy --clusterrole view --group {group}"
        ));
        lab.run("kubeconfig --user ada --revoke")
            .exits(1)
            .says("RoleBinding default/copy, RoleBinding default/theirs");
        for name in ["system:kube-scheduler", "kubernetes-admin", "a/b"] {
            lab.run(&format!("kubeconfig --user {name}")).exits(2);
        }

        lab.run("status").success().says("Warning: the CA");
        let metric = |name: &str| {
            let page = lab.run("status --prometheus").text();
            let line = page
                .lines()
                .find(|it| it.starts_with(&format!("kbundle_{name}{{")));
            line.and_then(|it| it.rsplit(' ').next()?.parse::<u64>().ok())
        };
        let days = (metric("ca_expiry_timestamp_seconds").unwrap()
            - metric("status_timestamp_seconds").unwrap())
            / 86400;
        assert_eq!(
            (days, metric("problems"), metric("node_ready")),
            (199, Some(0), Some(1))
        );
        lab.run("status --prometheus --json").exits(2);

        // The only control plane takes the API with it.
        lab.run("reboot --dry-run")
            .says("stop the API until the node is back");
        // A pod that was ready, and is not after the reboot, stops the round.
        let probe = json!({"exec": {"command": ["ls", "/host/recovered"]}, "periodSeconds": 1});
        let container = json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"], "readinessProbe": probe, "volumeMounts": [{"name": "run", "mountPath": "/host"}]});
        let spec = json!({"spec": {"containers": [container], "volumes": [{"name": "run", "hostPath": {"path": "/run"}}]}});
        try_create(cp1, &object("v1", "Pod", "slow", spec)).success();
        cp1.sh("touch /run/recovered");
        cp1.kubectl("wait --for condition=Ready pod/slow --timeout 60s");
        inventory.set("upgrade.drain-timeout = '40s'").write();
        reboot(&lab, &hosts, "--yes")
            .exits(1)
            .says("await-pods")
            .says("default/slow");
        let before = boots(&hosts);
        cp1.sh("touch /run/recovered");
        reboot(&lab, &hosts, "--yes").success();
        assert_eq!(boots(&hosts), before);
        prove_cluster(cp1, &["cp1"]);
        cp1.power_off();
        assert_eq!(
            (metric("host_reachable"), metric("node_ready")),
            (Some(0), None)
        );
        assert_ne!(metric("problems"), Some(0));
    }
}
