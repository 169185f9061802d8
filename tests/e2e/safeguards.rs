//! What a cluster keeps from strangers by default: its Secrets, its pods, and the promise of a NetworkPolicy.

use kbundle_tests::{Host, Lab, retry};
use serde_json::json;

use crate::scenario::{self, Cluster};

pub fn secrets_are_encrypted_at_rest(control_plane: &Host) {
    control_plane.kubectl("create secret generic at-rest --from-literal=a=secret-in-the-clear");
    control_plane.kubectl("create configmap at-rest --from-literal=a=public-in-the-clear");
    let search = |text| {
        control_plane
            .try_sh(&format!("grep -rq {text}-in-the-clear /var/lib/etcd"))
            .succeeded()
    };
    retry("the search finds what is not encrypted", 20, || {
        search("public").then_some(()).ok_or("not found")
    });
    assert!(!search("secret"));
}

fn network_policy() -> serde_json::Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny"}, "spec": {"podSelector": {}}})
}

pub fn a_network_policy_is_refused(control_plane: &Host) {
    scenario::try_create(control_plane, &network_policy())
        .exits(1)
        .says("enforces no NetworkPolicy")
        .says("network-policy = \"ignore\"");
}

/// Whether the operator's machine, which is on the nodes' segment, reaches CoreDNS's pod by its address.
pub fn a_stranger_reaches_a_pod(lab: &Lab, control_plane: &Host) -> bool {
    let place = control_plane.kubectl("get pods -n kube-system -l k8s-app=kube-dns --field-selector status.phase=Running -o 'jsonpath={.items[0].status.podIP} {.items[0].status.hostIP}'");
    let (pod, node) = place.split_once(' ').unwrap();
    let script = format!(
        "ip route replace {pod} via {node} || exit 9; timeout 3 bash -c ': </dev/tcp/{pod}/53' || exit 1"
    );
    let tried = kbundle_tests::Run::run(lab.command("sh").args(["-c", &script]));
    if !tried.succeeded() {
        tried.exits(1);
    }
    tried.succeeded()
}

pub fn strangers_reach_no_pod_unless_they_are_listed(cluster: &Cluster) {
    let reaches = || a_stranger_reaches_a_pod(&cluster.lab, &cluster.hosts[0]);
    cluster
        .hosts
        .iter()
        .for_each(|host| _ = host.sh("iptables -P FORWARD DROP; systemctl restart kbundle-upkeep"));
    assert!(!reaches());
    cluster
        .run_with_settings(
            &format!("cluster.pod-sources = ['{}']", Lab::OPERATOR_IP),
            |it| it.apply(""),
        )
        .success();
    assert!(reaches());
    cluster.apply("").success();
    assert!(!reaches());
    cluster.hosts.iter().for_each(|host| {
        _ = host.sh("iptables -P FORWARD ACCEPT; systemctl restart kbundle-upkeep")
    });
}

pub fn a_network_policy_is_refused_unless_the_inventory_ignores_it(cluster: &Cluster) {
    a_network_policy_is_refused(&cluster.hosts[0]);
    cluster
        .run_with_settings("cluster.network-policy = 'ignore'", |it| it.apply(""))
        .success();
    cluster.create(network_policy());
    cluster
        .lab
        .run("status")
        .says("its pod network enforces none");
    cluster.kubectl("delete networkpolicy deny");
    cluster.apply("").success();
}
