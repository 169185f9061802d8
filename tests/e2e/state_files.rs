//! Hosts whose state files are damaged or gone.

mod sweep {
    use kbundle_tests::{Lab, prove_cluster};

    use crate::upgrade::inventory_of;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn they_are_rebuilt_and_reset_still_cleans() {
        let lab = Lab::new();
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        inventory_of(&lab, &hosts);
        for host in &hosts {
            host.write("/opt/cni/bin/theirs", "");
            host.write("/usr/local/bin/kubeadm", "theirs");
        }
        lab.apply(&[]).success();
        cp1.kubectl("create configmap kept");

        cp1.sh("cd /var/lib/kbundle; truncate -s0 receipt.json runs.json store-v1/images.json store-v1/bundles/*.share.json");
        w1.sh("rm /var/lib/kbundle/receipt.json; truncate -s0 /etc/kbundle/pod-routes.json");
        lab.run("status").exits(1).says("kbundle apply");
        lab.apply(&[])
            .exits(3)
            .says("--yes")
            .never_says("is not kbundle's");
        lab.apply(&["--yes"]).success();
        lab.apply(&[]).success().says("Nothing to do");
        lab.run("status").success().says("lab");
        cp1.kubectl("get configmap kept");
        prove_cluster(cp1, &["cp1", "w1"]);

        cp1.sh("rm /var/lib/kbundle/baseline.json");
        w1.sh("cd /var/lib/kbundle; truncate -s0 receipt.json baseline.json");
        w1.sh("cp /etc/containerd/config.toml /etc/containerd/config.toml.bak");
        lab.run("reset --confirm lab")
            .success()
            .says("its baseline was lost");
        w1.sh("rm /etc/containerd/config.toml.bak");
        for host in &hosts {
            let left = "find /etc/kubernetes /etc/kbundle /etc/cni /etc/containerd /opt /usr/local/bin /var/lib/etcd /var/lib/kbundle  ! -type d 2>/dev/null | sort
                        find /etc/systemd/system -name 'k[bu]*' -o -name 'containerd*'; pgrep -l 'etcd|kube|containerd' || true";
            assert_eq!(
                host.sh(&format!("set +e +o pipefail; {left}")),
                "/opt/cni/bin/theirs\n/usr/local/bin/kubeadm"
            );
            assert_eq!(host.sh("cat /usr/local/bin/kubeadm"), "theirs");
        }
    }
}
