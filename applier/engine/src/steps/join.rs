//! Brings hosts into the cluster. Each step can be cut off anywhere and run again.
//!
//! The receipt's stage says how. Until `Prepared`, no etcd has run on the host, so kubeadm's files are
//! discarded and made anew. After it, nothing is reset: a half-joined control plane may hold a vote,
//! and wiping it would take the cluster's quorum with it.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Digest;
use kbundle_manifests::{Source, inventory::API_PORT};
use kbundle_planner::{
    diff::change,
    kube::{self, ApiEndpoint, Overlay, admission::fence_name, etcd::Member, objects::KubeNode},
    model::{self, JoinState, Node, membership},
    render::{self, cis, mounts},
};
use kbundle_protocol::{
    API_COMPONENTS, Configure, Discard, HostFile, Leftover, Membership, NoteSettings, Place,
    ReadFile, Record, RestartComponents, RestartKubelet, Restrict, Secret, SetAside, Stage, paths,
};

use super::{context::ApplyContext, credentials, dns, kubeadm, nodes, secrets_key};
use crate::{
    kube::{admission, etcd},
    operator::Event,
    random,
    wait::CLEANING_TIME,
};

const INIT_PREPARE: &[&str] = &["preflight", "certs", "kubeconfig"];
const INIT_REST: &[&str] = &[
    "etcd",
    "control-plane",
    "kubelet-start",
    "wait-control-plane",
    "upload-config",
    "upload-certs",
    "mark-control-plane",
    "bootstrap-token",
    "kubelet-finalize",
    "addon",
];
const JOIN_PREPARE: &[&str] = &["preflight", "control-plane-prepare"];
const JOIN_ETCD: &[&str] = &["check-etcd", "kubelet-start", "etcd-join"];
const JOIN_FINISH: &[&str] = &[
    "kubelet-wait-bootstrap",
    "control-plane-join",
    "wait-control-plane",
];

pub async fn record(run: &ApplyContext<'_>, node: &Node<'_>, stage: Stage) -> Result<()> {
    let cluster_id = match run.desired.cluster_id {
        // A new cluster's keys are there by now.
        None if stage == Stage::Done => {
            let key = run
                .api
                .agent()?
                .call(ReadFile {
                    path: paths::SERVICE_ACCOUNT_KEY.into(),
                })
                .await?;
            key.map(|key| Digest::of(key.expose()))
        }
        known => known,
    };
    let membership = Membership {
        cluster: run.desired.settings.name.clone(),
        cluster_id,
        node: node.name.to_string(),
        entry: run.desired.entry(node),
        stage,
        adopted: None,
    };
    run.agent(node).call(Record { membership }).await
}

pub async fn note_settings(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    overlay: &Overlay,
) -> Result<()> {
    run.agent(node)
        .call(NoteSettings {
            settings: overlay.digests(run.desired),
        })
        .await
}

async fn start(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    kubeadm::validate(run, node, None).await?;
    record(run, node, Stage::Started).await?;
    if run
        .desired
        .cluster
        .is_some_and(|cluster| cluster.is_fenced(node.name.as_str()))
    {
        admission::lift(run.api, &fence_name(node.name.as_str())).await?;
    }
    if node.join_state != JoinState::Fresh {
        run.agent(node)
            .call(Discard {
                leftover: Leftover::Credentials,
            })
            .await?;
    }
    Ok(())
}

pub async fn finish(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    if cis::is_on(run.desired) {
        let etcd = node
            .is_control_plane()
            .then(|| run.desired.settings.etcd_directory.clone());
        run.agent(node).call(Restrict { etcd }).await?;
    }
    if let Some(guard) = mounts::etcd_guard(run.desired, node) {
        run.agent(node).call(Place { files: vec![guard] }).await?;
    }
    record(run, node, Stage::Done).await
}

pub fn endpoint(node: &Node) -> ApiEndpoint {
    ApiEndpoint {
        host: node.id(),
        address: SocketAddr::new(node.ip(), API_PORT),
    }
}

async fn point_api_name(run: &ApplyContext<'_>, node: &Node<'_>, address: IpAddr) -> Result<()> {
    match run.desired.settings.record.vip {
        Some(_) => {
            run.agent(node)
                .call(Configure {
                    part: render::api_name(run.desired, address),
                })
                .await
        }
        None => Ok(()),
    }
}

pub async fn prepare_init(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    start(run, node).await?;
    let mut files = Vec::new();
    if let Some(ca) = &run.desired.inventory.cluster.ca {
        let read = |path| Source::read(path).map(|file| file.text().to_owned());
        files.push(HostFile::public(paths::CLUSTER_CA, read(&ca.cert)?));
        files.push(HostFile::private(paths::CLUSTER_CA_KEY, read(&ca.key)?));
    }
    files.extend(secrets_key::first(run));
    run.agent(node).call(Place { files }).await?;
    kubeadm::phases(
        run,
        node,
        "init",
        &[INIT_REST, &["show-join-command"]].concat(),
        kbundle_planner::render::kubeadm::init(run.desired, node),
    )
    .await?;
    record(run, node, Stage::Prepared).await
}

pub async fn init(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let mut done = INIT_PREPARE;
    if node.is_prepared() {
        check_ca(run, node)?;
        // The first attempt may have failed over an endpoint or a SAN that has since been corrected.
        run.agent(node)
            .call(Discard {
                leftover: Leftover::Addressed,
            })
            .await?;
        done = &["preflight"];
        secrets_key::make_if_missing(run, node).await?;
    }
    let skipped = [done, &["show-join-command"]].concat();
    let attempt = || {
        kubeadm::phases(
            run,
            node,
            "init",
            &skipped,
            kbundle_planner::render::kubeadm::init(run.desired, node),
        )
    };
    match attempt().await {
        // kubeadm can take the first attempt's pods for its own, and lose the API when the kubelet replaces them.
        Err(error)
            if node.is_prepared()
                && !error
                    .downcast_ref()
                    .is_some_and(|it: &kubeadm::Failed| it.has_waited) =>
        {
            attempt().await?
        }
        result => result?,
    }
    if node.is_prepared() {
        reread_mounted_files(run, node).await?;
    }
    run.api.add(endpoint(node));
    run.amend_record(|record| *record = change::first_record(run.desired))
        .await?;
    note_settings(run, node, &Overlay::wanted(run.desired)).await?;
    dns::set_up(run).await?;
    finish(run, node).await
}

fn check_ca(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    if let Some((wanted, held)) = run
        .desired
        .inventory
        .cluster
        .ca
        .as_ref()
        .zip(membership::ca_of(node.host))
    {
        ensure!(
            membership::same_ca(Source::read(&wanted.cert)?.text(), held),
            "the first attempt had another CA than `cluster.ca`; to use that one, begin again after `kbundle reset`"
        );
    }
    Ok(())
}

/// Components that the first attempt started may have read files that have changed since.
async fn reread_mounted_files(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let cluster = &run.desired.inventory.cluster;
    let listed = [
        &cluster.api_server,
        &cluster.controller_manager,
        &cluster.scheduler,
    ];
    let with_files = API_COMPONENTS
        .into_iter()
        .zip(listed)
        .filter(|(_, it)| !it.files.is_empty());
    let names = Vec::from_iter(with_files.map(|(name, _)| name.to_owned()));
    if names.is_empty() {
        return Ok(());
    }
    run.agent(node).call(RestartComponents { names }).await?;
    run.api.await_own(endpoint(node)).await
}

/// The checks have found this host blank at its former address, so its former etcd member is gone for good.
pub async fn forget(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    if run.desired.is_in_etcd(node) {
        for member in etcd::members(run.api)
            .await?
            .iter()
            .filter(|member| member.is_at(node.ip()))
        {
            etcd::remove(run.api, member).await?;
        }
    }
    delete_node(run, node).await
}

async fn delete_node(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    run.api.delete(&crate::kube::node(&node.name)).await
}

fn has_own_etcd(run: &ApplyContext) -> bool {
    run.desired
        .cluster
        .is_none_or(|cluster| cluster.etcd.is_some())
}

async fn join(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    skipped: &[&str],
    certificate_key: Option<Secret>,
) -> Result<()> {
    let config = kbundle_planner::render::kubeadm::join(
        run.desired,
        node,
        credentials::token(run).await?,
        certificate_key,
    );
    kubeadm::phases(run, node, "join", skipped, config).await
}

/// Ends a host's life as a node, and says where its etcd data and certificates now lie.
pub async fn set_aside(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let dirs = model::data_dirs_of(&run.fleet.hosts[node.id()], run.desired.inventory);
    let aside = run
        .agent(node)
        .send(SetAside { dirs }, &[], CLEANING_TIME)
        .await?;
    let note = format!(
        "{}: its former etcd data and certificates are in {}",
        node.name,
        aside.display()
    );
    run.operator.show(Event::Note(&note));
    Ok(())
}

pub async fn prepare_control_plane(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    start(run, node).await?;
    let peer = run.api.healthy().await?;
    point_api_name(run, node, peer.address.ip()).await?;
    secrets_key::copy(run, node, peer.host).await?;
    let key = credentials::certificate_key(run).await?;
    join(run, node, &[JOIN_ETCD, JOIN_FINISH].concat(), Some(key)).await?;
    let applied = run.record.borrow().applied.clone();
    note_settings(run, node, &applied).await?;
    record(run, node, Stage::Prepared).await
}

/// Makes a prepared control plane's manifests again, and the certificates that it lacks.
pub async fn prepare_again(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    point_api_name(run, node, run.api.healthy().await?.address.ip()).await?;
    let done = ["preflight", "control-plane-prepare/download-certs"];
    join(
        run,
        node,
        &[&done, JOIN_ETCD, JOIN_FINISH].concat(),
        unused_key(),
    )
    .await
}

/// Before 1.33, and with the gate off, kubeadm adds the etcd member only in its last phases.
fn joins_etcd_early(run: &ApplyContext) -> bool {
    let gate = |cluster: &kube::ClusterState| {
        cluster.config["featureGates"]["ControlPlaneKubeletLocalMode"].as_bool()
    };
    run.desired
        .cluster
        .and_then(gate)
        .unwrap_or(run.desired.minor().joins_etcd_early())
}

/// The certificates are on the host by now, and kubeadm only checks the key's form.
fn unused_key() -> Option<Secret> {
    Some(random::random_hex(32).into())
}

pub async fn join_etcd(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let (peer, resumed) = (run.api.healthy().await?, node.is_prepared());
    point_api_name(run, node, peer.address.ip()).await?;
    if resumed {
        secrets_key::renew(run, node, peer.host).await?;
    }
    let mut skipped = JOIN_PREPARE.to_vec();
    if has_own_etcd(run) {
        let members = etcd::members(run.api).await?;
        // etcd allows one learner, and one that was abandoned has no vote to lose.
        let is_listed = |member: &Member| {
            run.desired
                .nodes
                .iter()
                .any(|node| node.config().managed && member.is_at(node.ip()))
        };
        for learner in members
            .iter()
            .filter(|member| member.is_learner && !member.is_at(node.ip()))
        {
            if run.desired.settings.ours || is_listed(learner) {
                etcd::remove(run.api, learner)
                    .await
                    .context("removing an abandoned etcd learner")?;
            }
        }
        if members.iter().any(|member| member.is_at(node.ip())) {
            skipped.push("check-etcd");
        } else if resumed {
            let leftover = Leftover::EtcdLearner {
                data: run.desired.settings.etcd_directory.clone(),
            };
            run.agent(node).call(Discard { leftover }).await?;
        }
    }
    if resumed {
        // kubeadm does not start a kubelet whose Node is ready, and this one needs its new token.
        delete_node(run, node).await?;
    }
    if joins_etcd_early(run) {
        skipped.extend(JOIN_FINISH);
    }
    join(run, node, &skipped, unused_key()).await
}

pub async fn finish_control_plane(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let mut serves_itself = false;
    if joins_etcd_early(run) {
        // If its API server does not come up, kubeadm says best why.
        serves_itself = run.api.is_ready_soon(endpoint(node)).await;
        if serves_itself {
            // Before the Node registers, so that kube-proxy need not be replaced.
            use_own_api(run, node).await?;
            hasten_kubelet(run, node).await?;
        }
        join(run, node, &[JOIN_PREPARE, JOIN_ETCD].concat(), unused_key()).await?;
    }
    run.api.await_own(endpoint(node)).await?;
    if !serves_itself {
        use_own_api(run, node).await?;
    }
    finish(run, node).await?;
    run.api.add(endpoint(node));
    Ok(())
}

async fn use_own_api(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    point_api_name(run, node, node.ip()).await?;
    if run.desired.settings.record.vip.is_some() {
        nodes::replace_host_network_daemons(run, node).await?;
    }
    Ok(())
}

/// The kubelet has been asking an API server that was not up yet, and by now pauses for many seconds between tries.
async fn hasten_kubelet(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let path = crate::kube::node(&node.name);
    if run.api.find::<KubeNode>(&path).await?.is_some() {
        return Ok(());
    }
    let restart = RestartKubelet {
        serving: false,
        token: None,
    };
    run.agent(node).call(restart).await
}

pub async fn join_worker(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    start(run, node).await?;
    join(run, node, &[], None).await?;
    finish(run, node).await
}
