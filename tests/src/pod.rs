//! Proves a cluster by running pods. A node can be Ready and still run nothing.

use std::{
    process,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::json;

use crate::{BUSYBOX, Host, Output, Run, retry};

/// Asserts that on each of `nodes` a pod starts, answers `kubectl logs` and `kubectl exec`, and resolves a
/// Service by DNS.
#[track_caller]
pub fn prove_cluster(control_plane: &Host, nodes: &[&str]) {
    assert!(!nodes.is_empty(), "no nodes would prove nothing");
    let pods: Vec<_> = nodes
        .iter()
        .map(|node| Pod::create(control_plane, node, BUSYBOX))
        .collect();
    let service_ip = retry("the API answers", 60, || {
        control_plane
            .try_kubectl("get service kubernetes -o 'jsonpath={.spec.clusterIP}'")
            .result()
    });
    // The first search domain is `default.svc.` and the cluster's domain, whatever that is.
    let lookup =
        r#"timeout 2 nslookup "kubernetes.$(awk '/^search/ { print $2 }' /etc/resolv.conf)""#;
    for (pod, node) in pods.iter().zip(nodes) {
        pod.wait_until_running();
        retry(&format!("a pod on {node} resolves a Service"), 120, || {
            let answer = pod.try_sh(lookup);
            let is_right = answer
                .stdout
                .lines()
                .any(|line| line == format!("Address: {service_ip}"));
            is_right.then_some(()).ok_or(answer)
        });
    }
}

/// A pod that greets and sleeps. Dropping it deletes it, unless the test is failing.
pub struct Pod {
    pub name: String,
    control_plane: Host,
}

impl Pod {
    /// Creates it on `node`, whatever the node's taints. `image` needs a shell.
    #[track_caller]
    pub fn create(control_plane: &Host, node: &str, image: &str) -> Self {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "proof-{}-{}",
            process::id(),
            CREATED.fetch_add(1, Ordering::Relaxed)
        );
        let manifest = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name },
            "spec": {
                "nodeName": node,
                "tolerations": [{ "operator": "Exists" }],
                "terminationGracePeriodSeconds": 0,
                "containers": [{
                    "name": "main",
                    "image": image,
                    "command": ["sh", "-c", format!("echo {name} is up; exec sleep 3600")],
                }],
            },
        });
        // A new cluster refuses pods until it has made the default service account.
        retry(&format!("the API takes a pod for {node}"), 120, || {
            let mut apply = control_plane.command("kubectl");
            apply.args([
                "apply",
                "--validate=false",
                "--request-timeout=10s",
                "-f",
                "-",
            ]);
            apply
                .start_with_input(manifest.to_string().as_bytes())
                .wait()
                .result()
        });
        Self {
            name,
            control_plane: control_plane.clone(),
        }
    }

    /// Waits until `kubectl logs` shows the greeting.
    #[track_caller]
    pub fn wait_until_running(&self) {
        let Self {
            name,
            control_plane,
        } = self;
        retry(&format!("{name} runs and its log can be read"), 120, || {
            let log = control_plane.try_kubectl(&format!("--request-timeout=10s logs {name}"));
            log.stdout
                .contains(&format!("{name} is up"))
                .then_some(())
                .ok_or(log)
        });
    }

    /// Runs a script in the pod, through `kubectl exec`.
    pub fn try_sh(&self, script: &str) -> Output {
        self.control_plane
            .command("kubectl")
            .args(["exec", &self.name, "--", "sh", "-c", script])
            .run()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.control_plane.is_on() {
            let delete = format!(
                "--request-timeout=10s delete pod {} --force --wait=false",
                self.name
            );
            // A test may have ended with the API down on purpose.
            let _ = self.control_plane.try_kubectl(&delete);
        }
    }
}
