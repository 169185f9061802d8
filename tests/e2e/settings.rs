//! What the inventory can set, and what happens when one host fails.

use kbundle_tests::{Lab, prove_cluster, retry};

const CLUSTER: &str = r#"
[cluster]
node-names = "ip"
cert-sans = ["api.example.com", "192.0.2.7"]
etcd.data-dir = "/var/data/etcd"

[cluster.api-server]
args = { audit-policy-file = "/etc/audit policy.yaml", audit-log-path = "/var/log/audit/api.log" }
files = [{ from = "audit.yaml", to = "/etc/audit policy.yaml" }]

[merge]
cluster.certificateValidityPeriod = "48h"
kubelet.containerLogMaxSize = "7Mi"
kube-proxy.iptables.syncPeriod = "41s"
containerd.plugins."io.containerd.grpc.v1.cri".max_concurrent_downloads = 9
join.timeouts.kubeletHealthCheck = "15s"

[group.gpu]
labels = { "node-role.kubernetes.io/gpu" = "", tier = "group" }
taints = ["dedicated=gpu:NoSchedule"]
kubelet-args = { max-pods = "200", provider-id = "text://$HOME 100% \"so\"" }
dirs = { containerd = "/var/data/containerd", kubelet = "/var/data/kubelet", store = "/var/data/my store" }
"#;

mod sweep {
    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn settings_reach_the_cluster_and_a_failed_worker_stops_no_other() {
        let lab = Lab::new();
        let [cp1, w1, w2, w3] = lab.boot_all(["cp1", "w1", "w2", "w3"]);
        lab.write(
            "audit.yaml",
            "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, verbs: [create]}]",
        );
        let mut inventory = lab.inventory();
        inventory.control_plane(&cp1).set(CLUSTER);
        inventory.clone().set("merge.kubelet.maxPod = 5").write();
        lab.apply(&[])
            .exits(1)
            .says("cp1: prepare-init")
            .says("maxPod");
        // An init that fails late is finished with the corrected settings, SANs included.
        let mut mistaken = inventory.clone();
        mistaken.set(
            "merge.init.timeouts.controlPlaneComponentHealthCheck = '12s'\ncluster.cert-sans = []",
        );
        mistaken
            .set("cluster.api-server.args.no-such-flag = '1'")
            .write();
        lab.apply(&[])
            .exits(1)
            .says("cp1: init")
            .says("unknown flag: --no-such-flag");
        inventory.write();
        lab.apply(&[]).success();

        cp1.kubectl("run scheduled --image busybox:1.37 --overrides '{\"spec\": {\"terminationGracePeriodSeconds\": 0}}' -- sleep 600");
        retry("a single node schedules a pod", 60, || {
            cp1.try_kubectl("wait --for condition=Ready pod/scheduled")
                .result()
        });
        cp1.sh("curl -sSf --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1: https://api.example.com:6443/readyz https://192.0.2.7:6443/readyz");
        cp1.sh("grep -q scheduled /var/log/audit/api.log; test -d /var/data/etcd/member");
        cp1.try_sh("kubeadm certs check-expiration | grep '^apiserver '")
            .says(" 47h ");
        assert!(
            cp1.kubectl("get -n kube-system configmap kube-proxy -o yaml")
                .contains("syncPeriod: 41s")
        );
        assert!(
            cp1.sh("containerd config dump")
                .contains("max_concurrent_downloads = 9")
        );

        inventory.worker(&w1).worker(&w2).worker(&w3).unname(&w1);
        inventory.set_host(&w1, "groups = ['gpu']\nlabels.tier = 'own'");
        inventory
            .set_host(&w2, "kubelet-args.no-such-flag = '1'")
            .write();
        let outside = w3.files();
        let failed = lab.apply(&["--limit", "gpu,w2"]);
        failed
            .exits(1)
            .says("w2: join-worker")
            .says("unknown flag: --no-such-flag")
            .says("to fix:");
        w3.files().assert_same_as(&outside);
        assert_eq!(cp1.join_credentials(), "");

        let gpu = w1.ip.to_string();
        let field = |path: &str| cp1.kubectl(&format!("get node {gpu} -o 'jsonpath={{{path}}}'"));
        assert!(field(".metadata.labels").contains(r#""node-role.kubernetes.io/gpu":"""#));
        assert_eq!(field(".metadata.labels.tier"), "own");
        assert_eq!(field(".spec.taints[?(@.key==\"dedicated\")].value"), "gpu");
        assert_eq!(field(".status.capacity.pods"), "200");
        assert_eq!(field(".spec.providerID"), "text://$HOME 100% \"so\"");
        assert!(
            cp1.kubectl(&format!("get --raw /api/v1/nodes/{gpu}/proxy/configz"))
                .contains(r#""containerLogMaxSize":"7Mi""#)
        );
        w1.sh("cd /var/data; test -d kubelet/pods; test -d containerd/io.containerd.content.v1.content; test -d 'my store'/*/blobs");

        // The failed join is redone. A changed kubelet is restarted only with consent, and a label that is not kbundle's stays.
        cp1.kubectl(&format!("label node {gpu} theirs=yes"));
        inventory
            .remove(&w2)
            .worker(&w2)
            .remove(&w1)
            .worker(&w1)
            .unname(&w1);
        inventory.set("group.disks.dirs = { containerd = '/var/data/containerd', kubelet = '/var/data/kubelet', store = '/var/data/my store' }");
        inventory.set_host(&w1, "groups = ['disks']").write();
        lab.apply(&["--exclude", "w3"])
            .exits(3)
            .says("set up the kubelet")
            .says("--yes");
        lab.apply(&["--exclude", "w4"])
            .exits(2)
            .says("no host's name");
        lab.apply(&["--exclude", "w3", "--yes"]).success();
        assert_eq!(
            (
                &*field(".metadata.labels.tier"),
                &*field(".metadata.labels.theirs"),
                &*field(".spec.taints")
            ),
            ("", "yes", "")
        );
        retry("the kubelet's new limit", 30, || {
            (field(".status.capacity.pods") == "110")
                .then_some(())
                .ok_or("unchanged")
        });
        prove_cluster(&cp1, &["cp1", &gpu, "w2"]);

        let note = |value: &str| {
            cp1.kubectl(&format!(
                "annotate --overwrite node w2 kbundle/owned{value}"
            ));
        };
        note(r#"='{"format": 2, "content": []}'"#);
        let refused = lab.apply(&["--exclude", "w3", "--json"]);
        assert_eq!(refused.exits(3).blockers(), ["format: w2"]);
        lab.run("status")
            .exits(1)
            .says("w2: format: a newer kbundle");
        note("-");

        inventory
            .remove(&w3)
            .set("cluster.service-cidr = '10.97.0.0/16'\ncluster.cert-sans = []")
            .set_host(&w2, "name = 'other'")
            .write();
        assert_eq!(
            lab.apply(&["--json"]).exits(3).blockers(),
            ["fixed-setting:", "fixed-setting: other"]
        );
        inventory.remove(&w2).control_plane(&w2).write();
        lab.apply(&[])
            .exits(3)
            .says("w2, which joined in another role");
    }
}
