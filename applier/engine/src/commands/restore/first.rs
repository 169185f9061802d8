//! Starts a cluster's first control plane again, from a backup's certificates and data.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Pod},
    rbac::v1::ClusterRoleBinding,
};
use kbundle_bundles::Purpose;
use kbundle_planner::{
    kube::{
        ETCD_PORT,
        etcd::{ADVERTISED_URLS, PEER_PORT},
        objects::KubeNode,
    },
    model::Node,
    plan::access::Grant,
    render::{artifacts, kubeadm},
};
use kbundle_protocol::{
    Checkpoint, NewMember, NoteLastSnapshot, Place, RestoreEtcd, Stage, Unfinished,
};
use serde_json::{Value, json};

use crate::{
    backup::Backup,
    kube::{self, UNFINISHED_RESTORE, path},
    random::random_hex,
    steps::{ApplyContext, join, kubeadm::phases},
    wait::until,
};

/// The phases of `kubeadm init` to skip: the restored data has what they would create.
const SKIPPED: [&str; 5] = [
    "preflight",
    "upload-certs",
    "bootstrap-token",
    "addon",
    "show-join-command",
];

fn config(run: &ApplyContext, node: &Node, backup: &Backup) -> kbundle_protocol::Secret {
    let saved = backup.saved.clone();
    kubeadm::init_again(
        run.desired,
        node,
        saved.cluster_configuration,
        saved.kubelet_configuration,
    )
}

/// Restores etcd's data, then the certificates. With certificates alone, a later `apply` would start an empty cluster.
pub async fn restore_etcd(run: &ApplyContext<'_>, node: &Node<'_>, backup: &Backup) -> Result<()> {
    let mark = Checkpoint {
        change: Unfinished::Rejoin,
        paths: Vec::new(),
    };
    run.agent(node).call(mark).await?;
    join::record(run, node, Stage::Started).await?;
    // This also pulls etcd's image, where the site's registry serves it.
    crate::steps::kubeadm::run(
        run,
        node,
        &["init", "phase", "preflight"],
        config(run, node, backup),
    )
    .await?;
    let image =
        artifacts::image(run.desired, node, Purpose::Etcd).context("the bundle has no etcd")?;
    let restore = RestoreEtcd {
        snapshot: backup.snapshot,
        member: NewMember {
            name: node.name.to_string(),
            peers: [(node.name.to_string(), SocketAddr::new(node.ip(), PEER_PORT))].into(),
            goes_back: true,
            token: random_hex(8),
            data: run.desired.settings.etcd_directory.clone(),
        },
        image: image.name(),
        containerd: node.runtime.containerd(),
    };
    let limit = Duration::from_secs(600 + (backup.snapshot.size >> 20));
    run.agent(node).send(restore, &[], limit).await?;
    run.agent(node)
        .call(Place {
            files: backup.pki(),
        })
        .await?;
    join::record(run, node, Stage::Prepared).await
}

pub async fn start(run: &ApplyContext<'_>, node: &Node<'_>, backup: &Backup) -> Result<()> {
    phases(run, node, "init", &SKIPPED, config(run, node, backup)).await?;
    run.api.add(join::endpoint(node));
    if backup.is_from_the_past() {
        revoke_roles(run).await?;
    }
    kube::election::forget_leaders(run.api).await?;
    for former in kube::nodes(run.api).await? {
        if former.is_control_plane() && former.name != node.name.as_str() {
            kube::delete_node(run.api, &former.name).await?;
        }
    }
    until(async || shows_its_address(run, node).await).await?;
    if backup
        .saved
        .record
        .as_ref()
        .is_some_and(|it| it.noted_signers() != run.desired.settings.record.noted_signers())
    {
        run.amend_record(|_| {}).await?;
    }
    let path = backup
        .origin
        .as_ref()
        .map(|it| it.path.clone())
        .unwrap_or_default();
    let data = json!({"snapshot": backup.snapshot.digest, "path": path});
    let mark = json!({"metadata": {"name": UNFINISHED_RESTORE}, "data": data});
    run.api.put(&path::system::<ConfigMap>(), &mark).await?;
    // From here on, the cluster has more than any snapshot.
    let was_stopped = |it: &&Node| it.rejoins || it.facts().receipt.last_snapshot.is_some();
    for stopped in run.desired.selected().filter(was_stopped) {
        run.agent(stopped)
            .call(NoteLastSnapshot { snapshot: None })
            .await?;
    }
    join::note_settings(run, node, &run.desired.settings.record.applied).await?;
    join::finish(run, node).await
}

/// Nothing says which of the backup's roles have been revoked since, so all go.
async fn revoke_roles(run: &ApplyContext<'_>) -> Result<()> {
    let bindings: Vec<ClusterRoleBinding> =
        run.api.list(&path::all::<ClusterRoleBinding>()).await?;
    for grant in bindings.iter().filter_map(Grant::of) {
        run.api
            .delete(&path::all::<ClusterRoleBinding>().named(grant.name()))
            .await?;
    }
    Ok(())
}

/// Checks that the Node and its etcd pod, by which others join, show the host's address. The backup may have another.
async fn shows_its_address(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<Result<(), String>> {
    let object = run.api.find::<KubeNode>(&kube::node(&node.name)).await?;
    let pod = run
        .api
        .find::<Value>(&path::system::<Pod>().named(format!("etcd-{}", node.name)))
        .await?
        .unwrap_or_default();
    let url = format!("https://{}", SocketAddr::new(node.ip(), ETCD_PORT));
    let shows = object.is_some_and(|object| object.internal_ips.contains(&node.ip()))
        && pod["metadata"]["annotations"][ADVERTISED_URLS] == url;
    Ok(shows.then_some(()).ok_or_else(|| {
        format!(
            "the cluster does not list the node and its etcd at {}",
            node.ip()
        )
    }))
}
