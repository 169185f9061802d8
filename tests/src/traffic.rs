//! Clients that keep asking a cluster for things, to show that a change loses no request.

use serde_json::json;

use crate::{BUSYBOX, Host, retry};

const UNITS: [&str; 2] = ["ask-api", "ask-service"];

pub struct Traffic(Host);

impl Traffic {
    /// Deploys a two-replica Service with a disruption budget. From `worker`, one client then reads the API through the
    /// VIP and may retry once; another asks the Service and may not.
    pub fn start(control_plane: &Host, worker: &Host) -> Self {
        control_plane.write("/root/web.json", web().to_string());
        control_plane.kubectl("apply -f /root/web.json");
        control_plane.kubectl("rollout status deployment web --timeout 180s");
        let service = control_plane.kubectl("get service web -o 'jsonpath={.spec.clusterIP}'");
        let curl = "curl --silent --show-error --fail --output /dev/null";
        let (client, node) = (
            "/var/lib/kubelet/pki/kubelet-client-current.pem",
            &worker.name,
        );
        let api = format!(
            "{curl} --max-time 10 --cacert /etc/kubernetes/pki/ca.crt --cert {client} https://apiserver.cluster.local:6443/api/v1/nodes/{node}"
        );
        let requests = [
            format!("{api} || {api}"),
            format!("{curl} --max-time 10 http://{service}:8080/"),
        ];
        for (unit, request) in UNITS.into_iter().zip(requests) {
            retry("a first answer", 60, || worker.try_sh(&request).result());
            let script = format!(
                "while :; do if {request}; then echo ok; else date '+lost at %T'; fi; sleep 0.3; done >>/root/{unit}.log 2>&1"
            );
            worker.write(&format!("/root/{unit}"), script);
            worker.sh(&format!(
                "systemd-run --quiet --unit {unit} sh /root/{unit}"
            ));
        }
        Self(worker.clone())
    }

    #[track_caller]
    pub fn assert_nothing_was_lost(self) {
        for unit in UNITS {
            let log = self.0.sh(&format!(
                "systemctl --quiet is-active {unit}; systemctl stop {unit}; cat /root/{unit}.log"
            ));
            let (answered, rest): (Vec<_>, Vec<_>) = log.lines().partition(|&line| line == "ok");
            eprintln!(
                "{unit}: {} answered, {} complaints",
                answered.len(),
                rest.len()
            );
            assert!(
                answered.len() > 50 && !log.contains("lost"),
                "{unit}:\n{}",
                rest.join("\n")
            );
        }
    }
}

fn web() -> serde_json::Value {
    let (labels, metadata) = (json!({"app": "web"}), json!({"name": "web"}));
    let container = json!({
        "name": "web",
        "image": BUSYBOX,
        "command": ["sh", "-c", "echo hello >/tmp/index.html; trap exit TERM; httpd -f -p 8080 -h /tmp & wait"],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 2, "timeoutSeconds": 5},
        // As any server must, it serves on until every kube-proxy has heard that it is leaving.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}},
    });
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
         "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": [{"port": 8080}]}},
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata,
         "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}}},
    ]})
}
