//! Which nodes a pod could run on, by the rules that need no count of resources.

use std::collections::BTreeMap;

use serde_json::Value;

use super::objects::{KubeNode, controller, items, text};

pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// Whether the node's labels and taints let a pod of this spec in.
pub fn admits(node: &KubeNode, spec: &Value) -> bool {
    let mut selector = spec["nodeSelector"].as_object().into_iter().flatten();
    let affinity =
        &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let is_tolerated = |taint: &Value| {
        taint["effect"] == "PreferNoSchedule"
            || items(&spec["tolerations"])
                .iter()
                .any(|it| tolerates(it, taint))
    };
    selector.all(|(key, value)| node.labels.get(key).is_some_and(|own| value == own))
        && selects(affinity, node)
        && node.taints.iter().all(is_tolerated)
}

fn tolerates(toleration: &Value, taint: &Value) -> bool {
    let agrees =
        |field: &str| text(&toleration[field]).is_empty() || toleration[field] == taint[field];
    agrees("key")
        && agrees("effect")
        && (toleration["operator"] == "Exists"
            || text(&toleration["value"]) == text(&taint["value"]))
}

/// A selector that is absent selects every node.
fn selects(selector: &Value, node: &KubeNode) -> bool {
    let fields = BTreeMap::from([("metadata.name".to_owned(), node.name.clone())]);
    let holds = |term: &Value| {
        all_hold(&term["matchExpressions"], &node.labels) && all_hold(&term["matchFields"], &fields)
    };
    selector.is_null() || items(&selector["nodeSelectorTerms"]).iter().any(holds)
}

fn all_hold(requirements: &Value, labels: &BTreeMap<String, String>) -> bool {
    items(requirements).iter().all(|requirement| {
        let (own, values) = (
            labels.get(text(&requirement["key"])),
            items(&requirement["values"]),
        );
        let is_among = own.is_some_and(|own| values.iter().any(|value| value == own));
        let numbers = || {
            Some((
                own?.parse::<i64>().ok()?,
                text(values.first()?).parse::<i64>().ok()?,
            ))
        };
        match text(&requirement["operator"]) {
            "In" => is_among,
            "NotIn" => !is_among,
            "Exists" => own.is_some(),
            "DoesNotExist" => own.is_none(),
            "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
            _ => numbers().is_some_and(|(own, bound)| own < bound),
        }
    })
}

pub fn is_selected(pod: &Value, selector: &Value) -> bool {
    let own: BTreeMap<String, String> =
        serde_json::from_value(pod["metadata"]["labels"].clone()).unwrap_or_default();
    let mut labels = selector["matchLabels"].as_object().into_iter().flatten();
    labels.all(|(key, value)| own.get(key).is_some_and(|own| value == own))
        && all_hold(&selector["matchExpressions"], &own)
}

pub fn can_mount(node: &KubeNode, volume: &Value) -> bool {
    selects(&volume["spec"]["nodeAffinity"]["required"], node)
}

/// Such a volume mounts on any node, and has its data only where its pod runs now.
pub fn is_unplaced_directory(volume: &Value) -> bool {
    volume["spec"]["hostPath"].is_object() && volume["spec"]["nodeAffinity"]["required"].is_null()
}

pub fn claims(pod: &Value, volume: &Value) -> bool {
    let claim = &volume["spec"]["claimRef"];
    let is_it = |own: &Value| own["persistentVolumeClaim"]["claimName"] == claim["name"];
    claim["namespace"] == pod["metadata"]["namespace"]
        && items(&pod["spec"]["volumes"]).iter().any(is_it)
}

pub fn are_siblings(one: &Value, other: &Value) -> bool {
    controller(one)
        .zip(controller(other))
        .is_some_and(|(one, other)| one["uid"] == other["uid"])
}

/// Whether a pod's replacement could run on `node`. `neighbours` are the pods of its namespace.
pub fn can_move(pod: &Value, node: &KubeNode, neighbours: &[Value], volumes: &[Value]) -> bool {
    let shuns_its_kind =
        |term: &Value| term["topologyKey"] == HOSTNAME && is_selected(pod, &term["labelSelector"]);
    let apart = &pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let is_there =
        |other: &Value| other["spec"]["nodeName"] == *node.name && are_siblings(pod, other);
    node.is_ready()
        && !node.unschedulable
        && admits(node, &pod["spec"])
        && volumes
            .iter()
            .filter(|volume| claims(pod, volume))
            .all(|volume| can_mount(node, volume) && !is_unplaced_directory(volume))
        && !(items(apart).iter().any(shuns_its_kind) && neighbours.iter().any(is_there))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(taints: Value) -> KubeNode {
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let metadata = json!({"name": "w2", "labels": {"zone": "a", HOSTNAME: "w2"}});
        serde_json::from_value(
            json!({"metadata": metadata, "spec": {"taints": taints}, "status": status}),
        )
        .unwrap()
    }

    #[test]
    fn a_pod_stays_with_its_data_in_a_directory_of_the_node() {
        let pod = json!({"metadata": {"namespace": "a"}, "spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "db"}}]}});
        let moves = |kind: &str| {
            let volume = json!({"spec": {kind: {"path": "/db"}, "claimRef": {"namespace": "a", "name": "db"}}});
            can_move(&pod, &node(json!([])), &[], &[volume])
        };
        assert_eq!([moves("nfs"), moves("hostPath")], [true, false]);
    }

    #[test]
    fn taints_selectors_and_affinity_decide() {
        let tainted = node(json!([{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]));
        let tolerating = |toleration| admits(&tainted, &json!({"tolerations": [toleration]}));
        assert!(!admits(&tainted, &json!({})) && !tolerating(json!({"key": "gpu", "value": "no"})));
        assert!(
            tolerating(json!({"operator": "Exists"}))
                && tolerating(json!({"key": "gpu", "value": "yes"}))
        );

        let plain = node(json!([]));
        assert!(admits(&plain, &json!({"nodeSelector": {"zone": "a"}})));
        assert!(!admits(&plain, &json!({"nodeSelector": {"zone": "b"}})));
        let requiring = |operator| {
            let term = json!({"matchExpressions": [{"key": "zone", "operator": operator, "values": ["a"]}]});
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
            admits(&plain, &json!({"affinity": {"nodeAffinity": required}}))
        };
        assert!(
            requiring("In")
                && requiring("Exists")
                && !requiring("NotIn")
                && !requiring("DoesNotExist")
        );
    }

    #[test]
    fn a_pod_cannot_leave_its_local_volume_or_join_a_replica_that_it_shuns() {
        let apart =
            json!({"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": "db"}}});
        let pod = |node: &str| {
            json!({
                "metadata": {"namespace": "a", "labels": {"app": "db"}, "ownerReferences": [{"controller": true, "uid": "1"}]},
                "spec": {
                    "nodeName": node,
                    "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}],
                    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
                },
            })
        };
        let term =
            json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["w1"]}]});
        let volume = json!({"spec": {"claimRef": {"namespace": "a", "name": "data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}});
        let other = node(json!([]));
        assert!(can_move(&pod("w1"), &other, &[pod("w3")], &[]));
        assert!(!can_move(&pod("w1"), &other, &[pod("w2")], &[]));
        assert!(!can_move(&pod("w1"), &other, &[], &[volume]));
    }
}
