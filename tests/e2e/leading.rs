//! Settings whose fault only shows in the controller manager or scheduler that leads.

mod sweep {
    use crate::scenario::{Cluster, run_all};

    fn idle_controllers_stay_on_no_control_plane(cluster: &Cluster) {
        cluster
            .run_with_settings(
                "cluster.controller-manager.args.controllers = 'tokencleaner'",
                |it| it.apply("--yes"),
            )
            .exits(1)
            .says("cp1: reconfigure")
            .says("has made no pod")
            .says("went back to its former settings")
            .never_says("failed too");
        for host in &cluster.hosts {
            host.sh("! grep -q controllers=tokencleaner /etc/kubernetes/manifests/kube-controller-manager.yaml");
        }
        assert!(
            !cluster
                .kubectl("get validatingadmissionpolicies -o name")
                .contains("elect")
        );
    }

    /// Only the file changes, so the kubelet restarts nothing when it is put back.
    fn a_scheduler_forgets_a_file_that_is_taken_back(cluster: &Cluster) {
        let apply = |name: &str| {
            let head =
                "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration";
            let rest = format!(
                "clientConnection: {{kubeconfig: /etc/kubernetes/scheduler.conf}}\nprofiles: [schedulerName: {name}]"
            );
            cluster.lab.write("site", format!("{head}\n{rest}\n"));
            let settings = "cluster.scheduler = { args.config = '/etc/site', files = [{ from = 'site', to = '/etc/site' }] }";
            cluster.inventory.clone().set(settings).write();
            cluster.apply("--yes --limit cp1")
        };
        apply("default-scheduler").success();
        apply("other")
            .exits(1)
            .says("the scheduler has not looked")
            .says("went back to its former settings")
            .never_says("failed too");
        cluster.inventory.write();
        cluster.apply("--yes").success();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_standby_is_judged_as_the_leader() {
        run_all(
            || Cluster::of(&["cp1", "cp2"]),
            &[
                (
                    "idle controllers",
                    idle_controllers_stay_on_no_control_plane,
                ),
                (
                    "a scheduler's file",
                    a_scheduler_forgets_a_file_that_is_taken_back,
                ),
            ],
        );
    }
}
