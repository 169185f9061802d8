//! Success means that the cluster works: the probe, and what `status` sees.

use kbundle_tests::{BUSYBOX, Host, prove_cluster, retry};
use serde_json::json;

use crate::scenario::{Cluster, run_all};

fn probe_leftovers(hosts: &[Host]) -> String {
    let files = hosts
        .iter()
        .map(|host| host.sh("ls /etc/kubernetes/manifests"));
    let all = files.chain([hosts[0].kubectl("get pods,deployments,replicasets -A -o name")]);
    Vec::from_iter(all.filter(|listing| listing.contains("probe"))).join("\n")
}

pub fn dead_webhook() -> serde_json::Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let service = json!({"service": {"namespace": "default", "name": "nowhere"}});
    let hook = json!({"name": "a.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": service, "rules": [rule]});
    json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "site"}, "webhooks": [hook]})
}

mod sweep {
    use kbundle_tests::{Stepped, wait_until};

    use super::*;
    use crate::safeguards::{
        a_network_policy_is_refused_unless_the_inventory_ignores_it, secrets_are_encrypted_at_rest,
        strangers_reach_no_pod_unless_they_are_listed,
    };

    fn a_node_that_joins_and_does_not_work_fails_until_it_does(cluster: &Cluster) {
        let [stale, closed] = cluster.lab.boot_all(["stale", "closed"]);
        stale.write(
            "/etc/cni/net.d/05-former.conflist",
            r#"{"cniVersion": "0.4.0", "name": "former", "plugins": [{"type": "gone"}]}"#,
        );
        closed.sh("iptables -A FORWARD -p tcp -j REJECT");
        cluster
            .inventory
            .clone()
            .worker(&stale)
            .worker(&closed)
            .set_host(&stale, "skip-checks = ['leftovers']")
            .write();
        for _ in 0..2 {
            cluster
                .apply("")
                .exits(1)
                .says("a pod does not start there")
                .says("05-former.conflist, which is not kbundle's")
                .says("a pod there cannot reach a Service")
                .says("firewall");
        }
        assert_eq!(
            cluster.hosts[0].node_field("closed", ".spec.unschedulable"),
            "true"
        );
        cluster
            .lab
            .run("status")
            .exits(1)
            .says("stale: probe")
            .says("closed: probe")
            .never_says("w1: probe");

        stale.sh("rm /etc/cni/net.d/05-former.conflist");
        closed.sh("iptables -D FORWARD -p tcp -j REJECT");
        let rule = "FORWARD -s 10.244.0.0/16 -d 10.244.0.0/16 -j DROP";
        closed.sh(&format!("iptables -I {rule}"));
        cluster
            .apply("--limit closed")
            .exits(1)
            .says("cannot reach a pod on another node");
        cluster.apply("--limit closed --skip-check probe").success();
        assert_eq!(
            cluster.hosts[0].node_field("closed", ".spec.unschedulable"),
            ""
        );
        closed.sh(&format!("iptables -D {rule}"));
        cluster.apply("").success();
        assert_eq!(
            cluster.hosts[0].node_field("stale", ".spec.unschedulable"),
            ""
        );
        prove_cluster(&cluster.hosts[0], &["stale", "closed"]);
        cluster.lab.run("remove stale closed --yes").success();
        [stale, closed].iter().for_each(Host::power_off);
    }

    fn status_names_the_hop_on_a_member(cluster: &Cluster) {
        let w1 = &cluster.hosts[1];
        let bridge = r#"{"cniVersion": "0.4.0", "name": "other", "plugins": [{"type": "bridge", "bridge": "other0", "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}"#;
        w1.write("/etc/cni/net.d/05-other.conflist", bridge);
        cluster
            .await_problem("w1: probe: a pod there gets an address outside the Node's range")
            .says("05-other.conflist");
        w1.sh("rm /etc/cni/net.d/05-other.conflist; iptables -I FORWARD -s 10.244.0.0/16 -d 10.244.0.0/16 -j DROP");
        _ = cluster.await_problem("cannot reach a pod on another node");
        w1.sh("iptables -D FORWARD -s 10.244.0.0/16 -d 10.244.0.0/16 -j DROP");
        let one_way =
            "FORWARD -o cni0 ! -i cni0 -m conntrack --ctstate NEW -p tcp ! --dport 53 -j REJECT";
        w1.sh(&format!("iptables -I {one_way}"));
        _ = cluster.await_problem("w1: probe: other nodes cannot reach a pod there");
        w1.sh(&format!("iptables -D {one_way}"));
    }

    fn a_pod_whose_first_start_fails_is_replaced(cluster: &Cluster) {
        let w1 = &cluster.hosts[1];
        // It notes each pod, and fails for the first.
        w1.sh(
            r#"cd /opt/cni/bin; mv bridge /root/bridge; cat >bridge <<'END'
#!/bin/sh
if [ "$CNI_COMMAND" = ADD ]; then
  echo "$CNI_ARGS" | grep -o 'K8S_POD_UID=[^;]*' >>/root/pods
  [ "$(sort -u /root/pods | wc -l)" -gt 1 ] || exit 1
fi
exec /root/bridge
END
chmod +x bridge"#,
        );
        let status = cluster.lab.run("status");
        w1.sh("mv /root/bridge /opt/cni/bin/bridge");
        status.never_says("w1: probe");
        assert_ne!(w1.sh("sort -u /root/pods | wc -l"), "1");
    }

    fn a_change_that_only_a_full_node_gets_is_not_called_proven(cluster: &Cluster) {
        let (cp1, w1) = (&cluster.hosts[0], &cluster.hosts[1]);
        let running =
            cluster.kubectl("get pods -A --field-selector spec.nodeName=w1 -o name | wc -l");
        let mut inventory = cluster.inventory.clone();
        inventory
            .set_host(w1, &format!("kubelet-args.max-pods = '{running}'"))
            .write();
        cluster
            .apply("--yes")
            .exits(1)
            .says("a pod does not start there");
        cluster.apply("--yes --skip-check probe").success();
        retry("w1 is full", 60, || {
            (cp1.node_field("w1", ".status.allocatable.pods") == running)
                .then_some(())
                .ok_or("not yet")
        });
        cluster
            .lab
            .run("status")
            .success()
            .says("w1 was not probed");

        inventory.set_host(w1, "kubelet-args.v = '1'").write();
        cluster
            .apply("--yes")
            .exits(1)
            .says("no other node has passed with this change")
            .says("went back");
        inventory.set_host(cp1, "kubelet-args.v = '1'").write();
        cluster.apply("--yes").success().says("w1 is not proven");
        cluster.inventory.write();
        cluster.apply("--yes").success().never_says("not proven");
    }

    fn a_probe_that_failed_is_run_again(cluster: &Cluster) {
        let w1 = &cluster.hosts[1];
        w1.sh("iptables -I FORWARD -p tcp -j REJECT; rm /etc/sysctl.d/*kbundle*");
        cluster.give_up_soon();
        for _ in 0..2 {
            cluster.apply("").exits(1).says("w1: probe");
        }
        w1.sh("iptables -D FORWARD -p tcp -j REJECT");
        cluster.apply("").success();
    }

    fn a_kube_proxy_that_keeps_crashing_is_not_waited_for(cluster: &Cluster) {
        let patch = |edits: serde_json::Value| {
            cluster.kubectl(&format!(
                "patch -n kube-system daemonset kube-proxy --type json -p '{edits}'"
            ));
            cluster.kubectl("delete pods -n kube-system -l k8s-app=kube-proxy --field-selector spec.nodeName=w1");
        };
        let strategy = |kind| json!({"op": "replace", "path": "/spec/updateStrategy", "value": {"type": kind}});
        let arguments = "/spec/template/spec/containers/0/args";
        patch(
            json!([strategy("OnDelete"), {"op": "add", "path": arguments, "value": ["--no-such-flag"]}]),
        );
        cluster.hosts[1].sh("rm /etc/sysctl.d/*kbundle*");
        let limit = "upgrade.return-timeout = '9m'";
        let failed = cluster.run_with_settings(limit, |it| it.apply(""));
        failed.exits(1).says("w1: probe").says("no-such-flag");
        assert!(failed.elapsed.as_secs() < 9 * 60, "it waited to its limit");
        patch(json!([{"op": "remove", "path": arguments}, strategy("RollingUpdate")]));
        cluster.apply("").success();
    }

    fn a_lost_scheduler_fails_a_run_with_nothing_to_do(cluster: &Cluster) {
        let cp1 = &cluster.hosts[0];
        cp1.sh("mv /etc/kubernetes/manifests/kube-scheduler.yaml /root");
        cluster.kubectl("wait -n kube-system --for delete pod/kube-scheduler-cp1");
        cluster.apply("").exits(1).says("has no kube-scheduler");
        _ = cluster.await_problem("the scheduler has not looked at a Deployment's pod");
        // The controllers watch Deployments in all namespaces, and only kbundle in one.
        cluster.kubectl("get --raw /metrics | grep '^apiserver_request_total{code=\"200\".*resource=\"deployments\",scope=\"namespace\".*verb=\"WATCH\"'");
        cp1.sh("mv /root/kube-scheduler.yaml /etc/kubernetes/manifests");
    }

    fn deleted_core_addons_are_reported_and_made_again(cluster: &Cluster) {
        cluster.kubectl("scale -n kube-system deployment coredns --replicas 0");
        _ = cluster.await_problem("CoreDNS is scaled to nothing");
        cluster
            .apply("")
            .exits(1)
            .says("CoreDNS is scaled to nothing");
        cluster.kubectl("delete -n kube-system deployment/coredns daemonset/kube-proxy");
        cluster
            .await_problem("CoreDNS's Deployment is gone")
            .says("kube-proxy: its DaemonSet is gone");
        cluster.apply("--yes").success();
        prove_cluster(&cluster.hosts[0], &["cp1", "w1"]);
        cluster.apply("").success().says("Nothing to do");
    }

    fn an_image_that_cannot_be_pulled_is_named_and_blocks_a_join(cluster: &Cluster) {
        let image = "apps.example.com/side-loaded:1";
        cluster.deploy("side", 1, json!({}), json!({"image": image}));
        _ = cluster.await_problem(&format!("w1: images: {image} cannot be pulled"));
        cluster.apply("").exits(1).says(image);
        cluster.apply("--skip-check images").success();

        cluster.hosts[1].sh(&format!("ctr -n k8s.io images tag {BUSYBOX} {image}"));
        cluster.kubectl("delete pods -l app=side");
        cluster.await_deployment("side");
        let lacking = cluster.lab.boot("lacking");
        let mut inventory = cluster.inventory.clone();
        inventory.worker(&lacking).write();
        assert_eq!(
            cluster.apply("--json").exits(3).says(image).blockers(),
            ["images: lacking"]
        );
        inventory
            .set_host(&lacking, "taints = ['other:NoSchedule']")
            .write();
        cluster.apply("--dry-run").success();
        cluster.kubectl("delete deployment side");

        // Its registry takes connections, and the kubelet would not ask it.
        let image = format!("{}:22/side-loaded:1", cluster.hosts[0].ip);
        cluster.hosts[1].sh(&format!("ctr -n k8s.io images tag {BUSYBOX} {image}"));
        cluster.deploy(
            "never",
            1,
            json!({}),
            json!({"image": image, "imagePullPolicy": "Never"}),
        );
        cluster.await_deployment("never");
        cluster.inventory.clone().worker(&lacking).write();
        cluster.apply("--dry-run").exits(3).says(&image);
        cluster.kubectl("delete deployment never");

        for setting in [
            "merge.init.localAPIEndpoint.bindPort = 7443",
            "cluster.etcd.args.wal-dir = '/var/lib/etcd/log'",
        ] {
            cluster
                .lab
                .inventory()
                .control_plane(&lacking)
                .set(setting)
                .write();
            cluster.apply("--dry-run").exits(3).says("fixed-setting");
        }
        lacking.power_off();
    }

    fn a_removed_node_that_boots_stays_out_until_it_is_joined(cluster: &Cluster) {
        let (cp1, gone) = (&cluster.hosts[0], cluster.lab.boot("gone"));
        cluster.inventory.clone().worker(&gone).write();
        cluster.apply("").success();
        gone.power_off();
        cluster.lab.run("remove gone --yes --no-drain").success();
        gone.power_on();
        retry("its kubelet is turned away", 60, || {
            gone.try_sh("journalctl -u kubelet -b | grep 'the node gone was removed'")
                .result()
        });
        cp1.try_kubectl("get node gone").exits(1);
        cluster.apply("").success();
        prove_cluster(cp1, &["gone"]);
        cluster.lab.run("remove gone --yes").success();
        assert!(
            !cluster
                .kubectl("get validatingadmissionpolicies -o name")
                .contains("removed")
        );
        gone.power_off();
    }

    fn nodes_that_are_off_or_left_out_learn_of_a_new_one(cluster: &Cluster) {
        let ([cp1, w1], new) = (
            [&cluster.hosts[0], &cluster.hosts[1]],
            cluster.lab.boot("new"),
        );
        cluster.inventory.clone().worker(&new).write();
        cluster.kubectl("drain w1 --ignore-daemonsets --force --grace-period 1");
        w1.power_off();
        cluster
            .apply("--limit new")
            .success()
            .never_says("not proven")
            .never_says("no route");
        let route = format!(
            "ip route | grep '^{} via {}'",
            cp1.node_field("new", ".spec.podCIDR"),
            new.ip
        );
        cp1.sh(&route);
        w1.power_on();
        retry("w1 has learnt the route", 60, || w1.try_sh(&route).result());
        cluster.kubectl("uncordon w1");
        prove_cluster(cp1, &["w1", "new"]);
        retry("the hosts are as they should be", 60, || {
            cluster.apply("").result()
        });
        cluster.apply("").success().says("Nothing to do");

        new.power_off();
        cluster.kubectl("delete node new");
        retry("w1 has dropped the route", 10, || {
            w1.try_sh(&route).result().err().ok_or("it is there")
        });
    }

    fn ctrl_c_leaves_no_probe(cluster: &Cluster) {
        let w1 = &cluster.hosts[1];
        w1.sh("iptables -I FORWARD -p tcp -j REJECT; rm /etc/sysctl.d/*kbundle*");
        let mut run = Stepped::start(cluster.lab.apply_command(&["--json"]), Vec::new());
        wait_until("the probe's pod is there", 30, || {
            !probe_leftovers(&cluster.hosts).is_empty()
        });
        run.signal(libc::SIGINT);
        let (status, printed) = run.wait();
        assert_eq!(
            (status, &*probe_leftovers(&cluster.hosts)),
            (Some(1), ""),
            "{printed}"
        );
        w1.sh("iptables -D FORWARD -p tcp -j REJECT");
        cluster.apply("").success();
    }

    fn the_probe_works_under_admission_rules_and_leaves_nothing(cluster: &Cluster) {
        let is_probed = || {
            cluster.lab.run("status").success().never_says("not probed");
            assert_eq!(probe_leftovers(&cluster.hosts), "");
        };
        cluster
            .kubectl("label namespace kube-system pod-security.kubernetes.io/enforce=restricted");
        is_probed();
        cluster.kubectl("label namespace kube-system pod-security.kubernetes.io/enforce-");

        let (version, rule) = (
            "admissionregistration.k8s.io/v1",
            json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}),
        );
        let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]});
        cluster.create(json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicy", "metadata": {"name": "site"}, "spec": spec}));
        let spec = json!({"policyName": "site", "validationActions": ["Deny"]});
        cluster.create(json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": "site"}, "spec": spec}));
        retry("pods are refused", 30, || {
            cluster.hosts[0]
                .try_kubectl("run a --image a --dry-run=server")
                .result()
                .err()
                .ok_or("taken")
        });
        is_probed();
        cluster.hosts[1].sh("iptables -I FORWARD -p tcp -j REJECT");
        _ = cluster.await_problem("w1: probe");
        cluster.hosts[1].sh("iptables -D FORWARD -p tcp -j REJECT");
        cluster.kubectl("delete validatingadmissionpolicybinding site");

        cluster.create(dead_webhook());
        _ = cluster.await_problem("admission: the API takes no pod");
        cluster.apply("").exits(1).says("the API takes no pod");
        cluster.kubectl("delete validatingwebhookconfiguration site");
    }

    fn a_full_etcd_is_reported(cluster: &Cluster) {
        let alarm = |action: &str| {
            cluster.hosts[0].sh(&format!(
                r#"cd /etc/kubernetes/pki/etcd; ask() {{ curl -sSf --cacert ca.crt --cert peer.crt --key peer.key https://127.0.0.1:2379/v3/maintenance/$1 -d "$2"; }}
                id=$(ask status '{{}}' | sed 's/.*"member_id":"\([0-9]*\)".*/\1/'); ask alarm '{{"action": "{action}", "alarm": "NOSPACE", "memberID": "'$id'"}}'"#
            ));
        };
        cluster
            .lab
            .run("status")
            .success()
            .says("etcd on cp1: ")
            .says("of 2148 MB, leader");
        alarm("ACTIVATE");
        _ = cluster.await_problem("etcd has raised the alarm NOSPACE");
        cluster.apply("").exits(3).says("out of quota");
        cluster.apply("--repair").success();
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_cluster_that_does_not_work_is_not_called_well() {
        run_all(
            || Cluster::of(&["cp1", "w1"]),
            &[
                ("Secrets at rest", |cluster| {
                    secrets_are_encrypted_at_rest(&cluster.hosts[0])
                }),
                ("strangers", strangers_reach_no_pod_unless_they_are_listed),
                (
                    "a NetworkPolicy",
                    a_network_policy_is_refused_unless_the_inventory_ignores_it,
                ),
                (
                    "admission rules",
                    the_probe_works_under_admission_rules_and_leaves_nothing,
                ),
                ("a member's hops", status_names_the_hop_on_a_member),
                ("a failed probe", a_probe_that_failed_is_run_again),
                (
                    "a crashing kube-proxy",
                    a_kube_proxy_that_keeps_crashing_is_not_waited_for,
                ),
                ("a second pod", a_pod_whose_first_start_fails_is_replaced),
                (
                    "a full node",
                    a_change_that_only_a_full_node_gets_is_not_called_proven,
                ),
                (
                    "a lost scheduler",
                    a_lost_scheduler_fails_a_run_with_nothing_to_do,
                ),
                (
                    "deleted core add-ons",
                    deleted_core_addons_are_reported_and_made_again,
                ),
                (
                    "a missing image",
                    an_image_that_cannot_be_pulled_is_named_and_blocks_a_join,
                ),
                (
                    "a broken join",
                    a_node_that_joins_and_does_not_work_fails_until_it_does,
                ),
                (
                    "a removed node",
                    a_removed_node_that_boots_stays_out_until_it_is_joined,
                ),
                ("routes", nodes_that_are_off_or_left_out_learn_of_a_new_one),
                ("Ctrl-C", ctrl_c_leaves_no_probe),
                ("etcd's alarm", a_full_etcd_is_reported),
            ],
        );
    }
}
