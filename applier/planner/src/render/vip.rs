//! The VIP through which a worker reaches the API: lvscare's static pod, or the built-in keeper.

use std::net::SocketAddr;

use kbundle_bundles::Purpose;
use kbundle_protocol::{HostFile, Part, PartKind, Run, paths};
use serde_json::json;

use super::{artifacts, unit::Unit};
use crate::{
    model::{DesiredState, Node},
    text,
};

const STATIC_POD: &str = "/etc/kubernetes/manifests/kbundle-lvscare.yaml";

pub fn part(desired: &DesiredState, node: &Node) -> Option<Part> {
    let vip = desired
        .settings
        .record
        .vip
        .filter(|_| !node.is_control_plane())?;
    let mut care = vec![
        "care".to_owned(),
        format!(
            "--vs={}",
            SocketAddr::new(vip, desired.settings.endpoint.port)
        ),
    ];
    care.extend(
        desired
            .api_servers()
            .iter()
            .map(|server| format!("--rs={server}")),
    );
    care.extend(
        [
            "--interval=1s",
            "--health-timeout=1s",
            "--health-path=/readyz",
        ]
        .map(str::to_owned),
    );

    let image = artifacts::image(desired, node, Purpose::Lvscare)
        .filter(|_| artifacts::uses_lvscare(desired, node));
    let mut unit = Unit {
        name: "kbundle-vip.service",
        description: "kbundle: the API's virtual IP",
        order: &[
            "Wants=kbundle-upkeep.service",
            "After=kbundle-upkeep.service",
        ],
        command: [&[paths::AGENT.to_owned()], &care[..]].concat(),
        variables: &[],
        settings: &["Type=notify", "Restart=always", "RestartSec=1"],
        run: Run::Always,
    };
    let pod = match image {
        None => HostFile::absent(STATIC_POD),
        Some(image) => {
            // The VIP must work before the kubelet runs any pod, and lvscare never forgets a backend.
            unit.command.push("--run-once".to_owned());
            unit.settings = &["Type=oneshot", "RemainAfterExit=yes"];
            HostFile::private(STATIC_POD, static_pod(&image.name(), &care))
        }
    };
    Some(unit.with_files(PartKind::Vip, vec![pod]))
}

fn static_pod(image: &str, arguments: &[String]) -> String {
    text::json(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "kbundle-lvscare", "namespace": "kube-system"},
        "spec": {
            "hostNetwork": true,
            "priorityClassName": "system-node-critical",
            "priority": 2_000_001_000,
            "containers": [{
                "name": "lvscare",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["/usr/bin/lvscare"],
                "args": arguments,
                "securityContext": {"privileged": true},
                "volumeMounts": [{"name": "modules", "mountPath": "/lib/modules", "readOnly": true}],
            }],
            "volumes": [{"name": "modules", "hostPath": {"path": "/lib/modules"}}],
        },
    }))
}
