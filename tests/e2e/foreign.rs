//! Joining hosts to a cluster that kbundle did not create.

mod sweep {
    use kbundle_tests::{Lab, Upstream, plain_kubeadm_cluster, prove_cluster};

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn hosts_join_a_plain_kubeadm_cluster_and_its_nodes_stay_as_they_are() {
        let lab = Lab::new();
        let [old, cp2, w1] = lab.boot_all(["old", "cp2", "w1"]);
        plain_kubeadm_cluster(&old, &Upstream::start());
        // Until then the host's own kubelet is still making things.
        prove_cluster(&old, &["old"]);
        w1.sh("hostname Worker-One");
        let mut inventory = lab.inventory();
        inventory
            .control_plane(&old)
            .control_plane(&cp2)
            .worker(&w1)
            .unname(&w1)
            .write();
        lab.apply(&[])
            .exits(3)
            .says("old: not-managed")
            .says("managed = false");

        inventory.set_host(&old, "managed = false").write();
        let written = || old.files_under(&["/etc", "/opt", "/root", "/usr", "/tmp", "/dev/shm"]);
        let state = || {
            old.sh("ip route | grep -v cni0; pgrep 'kubelet|containerd$'; ls -A /var/lib; ls -A /run | grep kbundle || true")
        };
        let (files, before, their_token) = (written(), state(), old.join_credentials());
        assert_ne!(their_token, "");
        lab.apply(&[])
            .success()
            .says("this run does not change old")
            .says("worker-one is not proven");
        written().assert_same_as(&files);
        assert_eq!((state(), old.join_credentials()), (before, their_token));

        // The cluster's own endpoint and ranges, and none of kbundle's defaults.
        assert!(
            w1.sh("cat /etc/kubernetes/kubelet.conf")
                .contains(&format!("server: https://{}:6443", old.ip))
        );
        assert!(
            w1.sh("ip route").contains("10.100.0.0/16")
                && !w1.sh("cat /etc/hosts").contains("kbundle")
        );
        for (node, host) in [("cp2", &cp2), ("worker-one", &w1)] {
            let range = old.kubectl(&format!("get node {node} -o 'jsonpath={{.spec.podCIDR}}'"));
            old.sh(&format!("ip route add {range} via {}", host.ip));
        }
        lab.apply(&[]).success().never_says("not proven");
        assert_eq!(crate::upgrade::cordoned(&cp2), "");
        prove_cluster(&cp2, &["cp2", "worker-one"]);
        lab.apply(&[]).success().says("Nothing to do");
    }
}
