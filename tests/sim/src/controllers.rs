//! Kubelets, controllers and the scheduler. They do at once all that they would do in time.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    Host, World, api,
    cluster::Etcd,
    store::{SYSTEM, Store, name, text},
};

pub const LVSCARE: &str = "/etc/kubernetes/manifests/kbundle-lvscare.yaml";

/// By their Nodes' names.
type Kubelets<'a> = BTreeMap<&'a str, &'a Host>;

pub fn is_ready(object: &Value) -> bool {
    object["status"]["conditions"][0] == ready(true)
}

fn ready(is_so: bool) -> Value {
    json!({"type": "Ready", "status": if is_so { "True" } else { "False" }})
}

impl World {
    pub(crate) fn settle(&mut self) {
        if std::mem::replace(&mut self.is_settled, true) {
            return;
        }
        for host in 0..self.hosts.len() {
            if self.hosts[host].runs("etcd") && self.hosts[host].etcd.is_none() {
                if self.has_data {
                    self.violations.push(format!(
                        "{} started an empty cluster in place of one with data",
                        self.hosts[host].name
                    ));
                }
                self.found_etcd(host, Store::default());
            }
        }
        let clusters = Vec::from_iter((0..self.hosts.len()).map(|host| self.cluster_of(host)));
        for cluster in self.serving() {
            self.elect(cluster, "kube-controller-manager");
            self.elect(cluster, "kube-scheduler");
            let makes_pods = self.makes_pods(cluster);
            let own = self
                .hosts
                .iter_mut()
                .zip(&clusters)
                .filter(|(_, own)| **own == Some(cluster));
            let etcd = &mut self.clusters[cluster];
            let mut kubelets = Kubelets::new();
            for (host, _) in own {
                register(etcd, host);
                kubelets.insert(&host.name, host);
            }
            let store = &mut etcd.store;
            kubelets.retain(|name, _| store.get("nodes", "", name).is_some());
            report_nodes(store, &kubelets);
            if makes_pods {
                run_daemon_sets(store);
                run_deployments(store, &kubelets);
            }
            report_pods(store, &kubelets, self.crashing_image, self.stalled_kubelet);
            report_deployments(store);
        }
        self.learn_routes(&clusters);
    }
}

fn register(etcd: &mut Etcd, host: &mut Host) {
    let store = &mut etcd.store;
    if !host.has_registered && store.get("nodes", "", &host.name).is_none() {
        if api::admission(store, "nodes", &host.name).is_some() {
            return;
        }
        let mut turn = etcd.next_range..;
        let range = turn
            .by_ref()
            .map(|it| format!("10.{}.{}.0/24", 244 + it / 256, it % 256))
            .find(|range| {
                store
                    .all("nodes")
                    .all(|node| node["spec"]["podCIDRs"][0] != **range)
            });
        etcd.next_range = turn.start;
        let labels = json!({"kubernetes.io/hostname": host.name});
        store.put(
            "nodes",
            "",
            &host.name,
            json!({"metadata": {"labels": labels}, "spec": {"podCIDRs": [range]}}),
        );
    }
    host.has_registered = true;
}

fn report_nodes(store: &mut Store, kubelets: &Kubelets) {
    let nodes = BTreeSet::from_iter(store.all("nodes").map(|node| name(node).to_owned()));
    store.retain("pods", |pod| {
        pod["spec"]["nodeName"]
            .as_str()
            .is_none_or(|node| nodes.contains(node))
    });
    for node in &nodes {
        let Some(host) = kubelets.get(&**node) else {
            store.set_status("nodes", "", node, json!({"conditions": [ready(false)]}));
            continue;
        };
        let version = format!("v{}", host.release().map_or("", |it| it.kubernetes()));
        let status = json!({
            "conditions": [ready(host.pod_range().is_some())],
            "addresses": [{"type": "InternalIP", "address": host.ip}],
            "nodeInfo": {"kubeletVersion": version, "machineID": host.name},
            "allocatable": {"cpu": "4", "memory": "8Gi", "pods": "110"},
        });
        store.set_status("nodes", "", node, status);
        if let Some(mut pod) = host
            .text(LVSCARE)
            .and_then(|it| serde_json::from_str::<Value>(it).ok())
        {
            let name = format!("{}-{node}", name(&pod));
            pod["spec"]["nodeName"] = (**node).into();
            if store
                .get("pods", SYSTEM, &name)
                .is_none_or(|mirror| mirror["spec"] != pod["spec"])
            {
                store.delete("pods", SYSTEM, &name);
                let metadata = json!({"ownerReferences": [{"kind": "Node", "controller": true}]});
                store.put(
                    "pods",
                    SYSTEM,
                    &name,
                    json!({"metadata": metadata, "spec": pod["spec"]}),
                );
            }
        }
        for (component, pod) in host.components() {
            let flags = Vec::from_iter(
                pod.flags
                    .iter()
                    .map(|flag| format!("--{}={}", flag.name, flag.value)),
            );
            let metadata = json!({
                "labels": {"tier": "control-plane", "component": component},
                "annotations": {"kubernetes.io/config.hash": "1", "kubeadm.kubernetes.io/etcd.advertise-client-urls": format!("https://{}:2379", host.ip)},
                "ownerReferences": [{"kind": "Node", "controller": true}],
            });
            let spec = json!({"nodeName": node, "restarts": host.restarts.get(component).unwrap_or(&0), "hostNetwork": true, "containers": [{"image": pod.image, "command": flags}]});
            let name = format!("{component}-{node}");
            if store.get("pods", SYSTEM, &name).is_none_or(|mirror| {
                mirror["spec"] != spec
                    || mirror["metadata"]["annotations"] != metadata["annotations"]
            }) {
                store.delete("pods", SYSTEM, &name);
                store.put(
                    "pods",
                    SYSTEM,
                    &name,
                    json!({"metadata": metadata, "spec": spec}),
                );
            }
        }
    }
}

fn is_owned_by(pod: &Value, workload: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["uid"] == workload["metadata"]["uid"]
}

fn is_outdated(pod: &Value, workload: &Value) -> bool {
    is_owned_by(pod, workload) && pod["template"] != workload["spec"]["template"]
}

fn make_pod(store: &mut Store, workload: &Value, kind: &str, node: Option<&str>) {
    let mut pod = workload["spec"]["template"].clone();
    pod["template"] = pod.clone();
    pod["spec"]["nodeName"] = node.into();
    pod["metadata"]["ownerReferences"] = json!([{"kind": kind, "name": name(workload), "uid": workload["metadata"]["uid"], "controller": true}]);
    let name = format!("{}-{}", name(workload), store.next());
    store.put("pods", text(&workload["metadata"]["namespace"]), &name, pod);
}

fn run_daemon_sets(store: &mut Store) {
    for set in Vec::from_iter(store.all("daemonsets").cloned()) {
        if set["spec"]["updateStrategy"]["type"] != "OnDelete" {
            store.retain("pods", |pod| !is_outdated(pod, &set));
        }
        let own = store.all("pods").filter(|pod| is_owned_by(pod, &set));
        let places = BTreeSet::from_iter(own.map(|pod| text(&pod["spec"]["nodeName"])));
        for node in Vec::from_iter(
            store
                .all("nodes")
                .map(name)
                .filter(|node| !places.contains(node))
                .map(str::to_owned),
        ) {
            make_pod(store, &set, "DaemonSet", Some(&node));
        }
    }
}

/// Each pod goes to the node that has the fewest of its kind.
fn run_deployments(store: &mut Store, kubelets: &Kubelets) {
    for deployment in Vec::from_iter(store.all("deployments").cloned()) {
        let is_placed = |pod: &Value| kubelets.contains_key(text(&pod["spec"]["nodeName"]));
        store.retain("pods", |pod| {
            !is_owned_by(pod, &deployment) || (is_placed(pod) && !is_outdated(pod, &deployment))
        });
        let running = store
            .all("pods")
            .filter(|pod| is_owned_by(pod, &deployment))
            .count() as u64;
        for _ in running..deployment["spec"]["replicas"].as_u64().unwrap_or(1) {
            let fits = |node: &&Value| {
                is_ready(node)
                    && node["spec"]["unschedulable"] != true
                    && deployment["spec"]["template"]["spec"]["nodeSelector"].is_null()
            };
            let siblings = |node: &&str| {
                store
                    .all("pods")
                    .filter(|pod| is_owned_by(pod, &deployment) && pod["spec"]["nodeName"] == *node)
                    .count()
            };
            let node = store
                .all("nodes")
                .filter(fits)
                .map(name)
                .min_by_key(siblings)
                .map(str::to_owned);
            make_pod(store, &deployment, "ReplicaSet", node.as_deref());
        }
    }
}

fn report_pods(
    store: &mut Store,
    kubelets: &Kubelets,
    crashing_image: Option<&str>,
    stalled_kubelet: Option<&str>,
) {
    let status = |pod: &Value| {
        let (spec, uid) = (&pod["spec"], text(&pod["metadata"]["uid"]));
        let host = kubelets
            .get(text(&spec["nodeName"]))
            .filter(|host| host.has_image(text(&spec["containers"][0]["image"])));
        let ip = host.and_then(|host| match spec["hostNetwork"] == true {
            true => Some(host.ip),
            false => host.pod_range()?.hosts().nth(1),
        });
        let is_current = pod["status"]["podIP"] == json!(ip) && pod["status"].is_object();
        if is_current || stalled_kubelet == Some(text(&spec["nodeName"])) {
            return None;
        }
        let scheduled = json!({"type": "PodScheduled", "status": if spec["nodeName"].is_null() { "False" } else { "True" }});
        let container = json!({"containerID": uid, "restartCount": 0, "state": {"running": {"startedAt": "2020-01-01T00:00:00Z"}}});
        let container = match crashing_image == spec["containers"][0]["image"].as_str() {
            true => {
                json!({"restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}})
            }
            false => container,
        };
        let status = json!({
            "phase": if ip.is_some() { "Running" } else { "Pending" },
            "podIP": ip,
            "startTime": kubelets.get(text(&spec["nodeName"])).map(|_| "2020-01-01T00:00:00Z"),
            "conditions": [ready(ip.is_some()), scheduled],
            "containerStatuses": Vec::from_iter(ip.map(|_| container)),
        });
        Some((
            text(&pod["metadata"]["namespace"]).to_owned(),
            name(pod).to_owned(),
            status,
        ))
    };
    for (namespace, name, status) in Vec::from_iter(store.all("pods").filter_map(status)) {
        store.set_status("pods", &namespace, &name, status);
    }
}

fn ready_pods<'a>(store: &'a Store, workload: &'a Value) -> impl Iterator<Item = &'a Value> {
    store
        .all("pods")
        .filter(|pod| is_owned_by(pod, workload) && is_ready(pod))
}

fn report_deployments(store: &mut Store) {
    let count = |it: &Value| {
        (
            text(&it["metadata"]["namespace"]).to_owned(),
            name(it).to_owned(),
            ready_pods(store, it).count(),
        )
    };
    for (namespace, name, ready) in Vec::from_iter(store.all("deployments").map(count)) {
        let counts = [
            "replicas",
            "readyReplicas",
            "availableReplicas",
            "updatedReplicas",
        ]
        .map(|key| (key, ready));
        store.set_status("deployments", &namespace, &name, Value::from_iter(counts));
    }
    let Some(dns) = store.get("deployments", SYSTEM, "coredns") else {
        return store.retain("endpointslices", |_| false);
    };
    let endpoints = Vec::from_iter(ready_pods(store, dns).map(
        |pod| json!({"nodeName": pod["spec"]["nodeName"], "addresses": [pod["status"]["podIP"]]}),
    ));
    let metadata = json!({"labels": {"kubernetes.io/service-name": "kube-dns"}});
    store.put(
        "endpointslices",
        SYSTEM,
        "kube-dns",
        json!({"metadata": metadata, "endpoints": endpoints}),
    );
}
