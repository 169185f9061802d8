//! `adopt`.

mod sweep {
    use kbundle_tests::{
        BUSYBOX, KUBERNETES, Lab, Pod, Upstream, bundle_of, plain_kubeadm_cluster,
        plain_kubeadm_cluster_at, plain_kubeadm_worker, prove_cluster, retry,
    };
    use serde_json::json;

    use crate::upgrade::{assert_runs, inventory_of};

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_plain_kubeadm_cluster_is_adopted_and_then_upgraded() {
        let (upstream, old, lab) = (
            Upstream::start_with("1.33.4", 1),
            bundle_of("1.33.4"),
            Lab::new(),
        );
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        plain_kubeadm_cluster(cp1, &upstream);
        plain_kubeadm_worker(cp1, w1, &upstream);
        let pod = Pod::create(cp1, "w1", BUSYBOX);
        pod.wait_until_running();
        let mut inventory = inventory_of(&lab, &hosts);
        let unchanged = || {
            let pods = [
                cp1.processes("^(etcd|kube-apiserver)$"),
                w1.processes("^sleep$"),
            ];
            (
                pods,
                cp1.node_field("w1", ".metadata.uid"),
                w1.sh(
                    "grep -hv '# added by kbundle$' /etc/containerd/config.toml /etc/cni/net.d/*",
                ),
            )
        };
        // On cgroup v1, runc and systemd do this to a container now and then.
        w1.sh(r#"cd /sys/fs/cgroup; [ -d devices ] || exit 0
               pid=$(pgrep -x sleep); pause=$(pgrep -P $(ps -o ppid= $pid) | grep -vx $pid)
               echo $pause >devices$(dirname $(grep -oP ':devices:\K.*' /proc/$pause/cgroup))/cgroup.procs"#);
        let before = unchanged();

        lab.run_with("adopt --yes", kbundle_tests::standard_bundle())
            .exits(3)
            .says("adopting changes no version");
        let edit = |from: &str, to: &str| {
            cp1.kubectl(&format!("get -n kube-system configmap kubeadm-config -o yaml | sed 's/^      {from}:/      {to}:/' | kubectl replace -f -"))
        };
        edit("local", "external");
        lab.run_with("adopt --yes", &old)
            .exits(3)
            .says("etcd is external");
        edit("external", "local");
        lab.run_with("adopt", &old)
            .exits(3)
            .says("keep the kubelet's --max-pods")
            .says("--yes");

        // A drop-in that keeps the packaged kubelet in place.
        let drop_in = "/etc/systemd/system/kubelet.service.d/90-site.conf";
        w1.sh(&format!("mkdir -p $(dirname {drop_in}); cp /lib/systemd/system/kubelet.service.d/10-kubeadm.conf {drop_in}"));
        lab.run_with("adopt --yes", &old)
            .exits(1)
            .says("w1: take-over")
            .says("systemctl cat kubelet")
            .says("went back");
        assert_eq!(
            w1.sh("readlink /proc/$(pgrep -x containerd)/exe"),
            "/usr/bin/containerd"
        );
        w1.sh(&format!("rm {drop_in}"));
        lab.run_with("adopt --yes", &old)
            .success()
            .says("Adopted 1 host");

        assert_eq!(unchanged(), before);
        for host in &hosts {
            assert_eq!(host.sh("for pid in $(pgrep -x 'kubelet|containerd'); do readlink /proc/$pid/exe; done | grep -c ^/opt/kbundle/"), "2");
        }
        lab.run_with("adopt", &old).success().says("Nothing to do");
        lab.run_with("apply --yes", &old).success();
        lab.run_with("apply", &old).success().says("Nothing to do");

        // A receipt that is rebuilt tells the inventory's flags from those that the kubelet came with.
        inventory
            .clone()
            .set_host(w1, "kubelet-args.v = '1'")
            .write();
        lab.run_with("apply --yes", &old).success();
        w1.sh("rm /var/lib/kbundle/receipt.json");
        lab.run_with("apply --yes", &old).success();
        let flags = || {
            w1.sh("grep -oE -- '--(v|max-pods)=[0-9]+' /etc/systemd/system/kubelet.service | xargs")
        };
        assert_eq!(flags(), "--max-pods=77 --v=1");
        inventory.write();
        lab.run_with("apply --yes", &old).success();
        assert_eq!(flags(), "--max-pods=77");

        inventory
            .set("cluster.cert-sans = ['api.example.com']")
            .write();
        lab.apply(&["--yes"]).success();
        assert_runs(KUBERNETES, &lab, &hosts);
        assert_eq!(cp1.node_field("w1", ".status.capacity.pods"), "77");
        cp1.sh("curl -sSf --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1: https://api.example.com:6443/readyz");
        prove_cluster(cp1, &["cp1", "w1"]);
    }

    /// The layout of a sealos cluster, made by hand. A rule stands for its IPVS table, which the lab's kernel may lack.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn sealoss_lvscare_pod_gives_way_to_the_keeper() {
        const POD: &str = "/etc/kubernetes/manifests/kube-sealos-lvscare.yaml";
        let (upstream, lab) = (Upstream::start(), Lab::new());
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        cp1.sh(&format!(
            "echo {} apiserver.cluster.local >>/etc/hosts",
            cp1.ip
        ));
        w1.sh(&format!(
            "echo 10.103.97.9 apiserver.cluster.local >>/etc/hosts; ip route add 10.103.97.9 dev eth0
             nft 'add table ip theirs; add chain ip theirs out {{ type nat hook output priority 0; }}; add rule ip theirs out ip daddr 10.103.97.9 dnat to {}'",
            cp1.ip
        ));
        plain_kubeadm_cluster_at("apiserver.cluster.local", cp1, &upstream);
        plain_kubeadm_worker(cp1, w1, &upstream);
        let container = json!({"name": "lvscare", "image": BUSYBOX, "command": ["sh", "-c", "sleep 3600"], "args": ["care", "--vs", "10.103.97.9:6443"]});
        let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container]});
        w1.write(POD, json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kube-sealos-lvscare", "namespace": "kube-system"}, "spec": spec}).to_string());
        let their_pod = || {
            cp1.try_kubectl("get -n kube-system pod kube-sealos-lvscare-w1")
                .result()
        };
        retry("their pod runs", 60, their_pod);

        inventory_of(&lab, &hosts);
        lab.run_with("adopt --yes", kbundle_tests::standard_bundle())
            .success();
        retry("their pod is gone", 60, || {
            their_pod().err().ok_or("it runs")
        });
        w1.sh("nft delete table ip theirs");
        w1.sh("curl -sSf --max-time 5 --cacert /etc/kubernetes/pki/ca.crt https://apiserver.cluster.local:6443/readyz");
        assert!(
            w1.sh("getent hosts apiserver.cluster.local")
                .starts_with("10.103.97.9")
        );
        lab.apply(&["--yes"]).success();
        assert_runs(KUBERNETES, &lab, &hosts);
        prove_cluster(cp1, &["cp1", "w1"]);
    }
}
