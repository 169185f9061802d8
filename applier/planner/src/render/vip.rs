//! The VIP through which a worker reaches the API: lvscare's static pod, or the built-in keeper.

use std::{net::SocketAddr, path::Path};

use kbundle_bundles::Purpose;
use kbundle_protocol::{Content, Drift, HostFile, Part, PartKind, Run, Secret, paths};
use serde_json::{Value, json};

use super::{artifacts, unit::Unit};
use crate::{
    model::{DesiredState, Node},
    text,
};

pub const POD_NAME: &str = "kbundle-lvscare";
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
    // An API server that refuses anonymous requests is up all the same.
    care.extend(["--health-path=/readyz", "--health-status=401,403"].map(str::to_owned));
    // Not for lvscare, which deletes even the last backend after two late answers.
    let pace = ["--interval=1s", "--health-timeout=1s"].map(str::to_owned);

    let image = artifacts::image(desired, node, Purpose::Lvscare)
        .filter(|_| artifacts::uses_lvscare(desired, node));
    let mut unit = Unit {
        name: "kbundle-vip.service",
        description: "kbundle: the API's virtual IP",
        order: &[
            "Wants=kbundle-upkeep.service",
            "After=kbundle-upkeep.service",
        ],
        command: [&[paths::AGENT.to_owned()], &care[..], &pace].concat(),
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

/// If `part` gives a worker another lvscare: its image, and the part with the image that runs now.
pub fn lvscare_change(part: &Part, drift: &Drift) -> Option<(String, Part)> {
    let image_of = |text: &Secret| {
        let pod: Value = serde_json::from_str(text.expose()).ok()?;
        Some(pod["spec"]["containers"][0]["image"].as_str()?.to_owned())
    };
    let mut former = part.clone();
    let file = former
        .files
        .iter_mut()
        .find(|it| it.path == Path::new(STATIC_POD))?;
    let Content::Text { text, .. } = &mut file.content else {
        return None;
    };
    let (old, new) = (image_of(drift.texts.get(&file.path)?)?, image_of(text)?);
    *text = text.expose().replace(&new, &old).into();
    (old != new).then_some((new, former))
}

fn static_pod(image: &str, arguments: &[String]) -> String {
    text::json(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": POD_NAME, "namespace": "kube-system"},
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
