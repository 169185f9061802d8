//! A change that breaks pods reaches one node, and is taken back.

mod sweep {
    use kbundle_tests::{BUSYBOX, KUBERNETES, Pod, bundle_with, kill_during, prove_cluster, retry};

    use crate::scenario::{Cluster, run_all};

    fn with_runc(program: &str) -> std::path::PathBuf {
        bundle_with(
            KUBERNETES,
            |manifest| format!("{manifest}\n[sources.runc]\nfrom = 'file:{program}'\n"),
            &[],
        )
    }

    fn a_runc_that_does_not_run_drains_nothing(cluster: &Cluster) {
        let pod = Pod::create(&cluster.hosts[0], "w1", BUSYBOX);
        pod.wait_until_running();
        cluster
            .lab
            .run_with("apply --yes", &with_runc("/usr/bin/false"))
            .exits(1)
            .says("the bundle's runc does not run on this host");
        pod.try_sh("true").success();
        cluster.apply("").success().says("Nothing to do");
    }

    fn a_runc_that_starts_no_pod_is_taken_back(cluster: &Cluster) {
        let untouched = cluster.hosts[1].processes("^kubelet$");
        cluster
            .lab
            .run_with("apply --yes", &with_runc("/usr/bin/true"))
            .exits(1)
            .says("cp1: switch: a pod does not start there")
            .says("went back");
        assert_eq!(cluster.hosts[1].processes("^kubelet$"), untouched);
        prove_cluster(&cluster.hosts[0], &["cp1", "w1"]);
        cluster.apply("--yes").success();
    }

    fn lives(cluster: &Cluster, program: &str) -> Vec<String> {
        cluster
            .hosts
            .iter()
            .map(|host| host.processes(&format!("^{program}$")))
            .collect()
    }

    fn changed(before: &[String], after: &[String]) -> usize {
        before
            .iter()
            .zip(after)
            .filter(|(before, after)| before != after)
            .count()
    }

    fn bad_runtime_and_kubelet_settings_reach_one_node_and_are_taken_back(cluster: &Cluster) {
        let cases = [
            (
                "containerd",
                "merge.containerd.plugins.'io.containerd.grpc.v1.cri'.containerd.default_runtime_name = 'nvidia'",
                "a pod does not start there",
            ),
            (
                "kubelet",
                "merge.kubelet.clusterDNS = ['10.96.0.99']",
                "cannot resolve a Service's name",
            ),
        ];
        for (program, setting, hop) in cases {
            let before = lives(cluster, program);
            cluster
                .run_with_settings(setting, |it| it.apply("--yes"))
                .exits(1)
                .says(hop)
                .says("went back")
                .never_says("failed too");
            assert_eq!(changed(&before, &lives(cluster, program)), 1);
            cluster.apply("").success().says("Nothing to do");
        }
        prove_cluster(&cluster.hosts[0], &["cp1", "w1"]);
    }

    fn a_bad_kube_proxy_setting_is_taken_back_also_after_a_kill(cluster: &Cluster) {
        let bad = "merge.kube-proxy.iptables.syncPeriod = '30'";
        let state = || {
            cluster.kubectl("get -n kube-system configmap,daemonset kube-proxy -o 'jsonpath={..data} {..updateStrategy} {..template}'")
        };
        let (before, former) = (lives(cluster, "kube-proxy"), state());
        cluster
            .run_with_settings(bad, |it| it.apply("--yes"))
            .exits(1)
            .says("kube-proxy is not running steadily")
            .says("went back")
            .never_says("failed too");
        assert_eq!(
            (changed(&before, &lives(cluster, "kube-proxy")), state()),
            (1, former.clone())
        );
        cluster.apply("").success().says("Nothing to do");

        let cut_off_and_apply = |settings: &str| {
            cluster.inventory.clone().set(bad).write();
            kill_during(
                cluster.lab.apply_command(&["--yes", "--json"]),
                "kube-proxy",
                5.0,
            );
            _ = cluster.await_problem("kube-proxy");
            cluster.inventory.clone().set(settings).write();
            retry("the next run mends it", 30, || {
                cluster.apply("--yes").result()
            });
            cluster.inventory.write();
        };
        cut_off_and_apply("");
        assert_eq!(state(), former);
        cut_off_and_apply("merge.kube-proxy.iptables.masqueradeAll = true");
        cluster.apply("--yes").success();
    }

    fn a_corefile_that_resolves_nothing_is_taken_back(cluster: &Cluster) {
        cluster
            .lab
            .write("other", ".:53 {\n health\n ready\n whoami\n}\n");
        cluster
            .run_with_settings("cluster.corefile = 'other'", |it| it.apply("--yes"))
            .exits(1)
            .says("cannot resolve")
            .says("CoreDNS went back");
        cluster.apply("").success();

        // Broken by hand, so that there is nothing to go back to.
        cluster.kubectl(
            r#"patch -n kube-system configmap coredns -p '{"data": {"Corefile": "broken {"}}'"#,
        );
        cluster.kubectl("delete pods -n kube-system -l k8s-app=kube-dns --grace-period 1");
        _ = cluster.await_problem("CoreDNS");
        cluster.apply("--yes").success();
        prove_cluster(&cluster.hosts[0], &["w1"]);
    }

    fn a_controller_manager_that_makes_no_pods_is_taken_back(cluster: &Cluster) {
        cluster
            .run_with_settings(
                "cluster.controller-manager.args.controllers = 'bootstrapsigner,tokencleaner'",
                |it| it.apply("--yes"),
            )
            .exits(1)
            .says("the controller manager has made no pod")
            .says("went back");
        cluster.apply("").success();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_change_that_breaks_pods_is_taken_back() {
        run_all(
            || Cluster::of(&["cp1", "w1"]),
            &[
                (
                    "a runc that does not run",
                    a_runc_that_does_not_run_drains_nothing,
                ),
                (
                    "a runc that starts no pod",
                    a_runc_that_starts_no_pod_is_taken_back,
                ),
                (
                    "bad runtime and kubelet settings",
                    bad_runtime_and_kubelet_settings_reach_one_node_and_are_taken_back,
                ),
                (
                    "a bad kube-proxy setting",
                    a_bad_kube_proxy_setting_is_taken_back_also_after_a_kill,
                ),
                (
                    "no controllers",
                    a_controller_manager_that_makes_no_pods_is_taken_back,
                ),
                (
                    "a bad Corefile",
                    a_corefile_that_resolves_nothing_is_taken_back,
                ),
            ],
        );
    }
}
