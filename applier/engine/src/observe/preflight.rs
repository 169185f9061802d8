//! What a run finds out before it plans: how the hosts differ from the desired state, and what blocks it.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kbundle_manifests::{Check, Source, inventory::Role};
use kbundle_planner::{
    Problem,
    checks::{self, upgrade},
    diff::{NodeDiff, change::Change, static_pods::AgainstInventory},
    model::{Certificate, DesiredState, JoinState, Node, State, membership},
};
use kbundle_protocol::{CertificateUse, ReadVitals, paths};

use super::{
    floating_ip, health, images, reach, static_pods, supply,
    survey::{Depth, survey},
};
use crate::{
    bundle_source::BundleSource, clock, fleet::Fleet, kube::placement::Placement, operator::Error,
    session::Session,
};

/// What the hosts must be fit for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Delivery,
    Adoption,
    Install,
}

/// Compares the hosts with the desired state, and stops with all blockers if there is any.
pub async fn inspect<'a>(
    source: &'a BundleSource<'a>,
    session: &Session<'_>,
    desired: &'a DesiredState<'a>,
    scope: Scope,
    repair: bool,
) -> Result<Vec<NodeDiff<'a>>, Error> {
    let (fleet, installing) = (session.fleet, scope != Scope::Delivery);
    let depth = if repair {
        Depth::Everything
    } else {
        Depth::Sizes
    };
    let (mut hosts, mut blockers) = survey(depth, desired, fleet, source).await;
    let unsupplied = supply::find(source, desired, &mut hosts, session).await;
    let mut found = Vec::new();
    if installing {
        found.extend(reach::check(desired, fleet).await);
        found.extend(floating_ip::taken(desired, fleet).await);
        found.extend(
            checks::cluster::full_etcd(desired).filter(|_| !repair || scope != Scope::Install),
        );
        found.extend(images::check(desired, &hosts, session).await?);
        found.extend(hand_edits(desired, &hosts, fleet).await);
        found.extend(shut_out_kubelets(desired, fleet, repair).await);
        found.extend(dead_webhook(desired, &hosts, session).await);
        let members = desired.selected().filter(|node| !node.rejoins);
        found.extend(members.filter_map(|node| membership::lost_data(&fleet.hosts[node.id()])));
    }
    blockers.extend(checks::run(desired, &hosts, found, installing));
    blockers.extend(unsupplied);
    blockers.extend(init_blocker(desired, fleet).filter(|_| installing));
    if let Some(problem) =
        checks::cluster::unfinished_restore(desired, &fleet.hosts).filter(|_| installing)
    {
        // What else is wrong follows from it.
        blockers = vec![problem];
    }
    blockers.extend(upgrade::unfinished_adoptions(desired).filter(|_| scope == Scope::Install));
    if !blockers.is_empty() || !fleet.blockers.is_empty() {
        return Err(session.blocked(blockers));
    }
    let is_drained =
        |diff: &&mut NodeDiff| scope == Scope::Install && Change::of(desired, diff).drains;
    let mut drained = Vec::from_iter(hosts.iter_mut().filter(is_drained));
    if !drained.is_empty() {
        let placement = Placement::read(&session.api).await?;
        placement.plan_drains(&session.api, &mut drained).await?;
        blockers.extend(drained.iter().flat_map(|diff| diff.drain_blockers(desired)));
    }
    match blockers.is_empty() {
        true => Ok(hosts),
        false => Err(session.blocked(blockers)),
    }
}

/// Finds a pod webhook that is down. It would refuse the mirror pods that kubeadm waits for, a new node's kube-proxy, and a drained pod's replacement.
async fn dead_webhook(
    desired: &DesiredState<'_>,
    diffs: &[NodeDiff<'_>],
    session: &Session<'_>,
) -> Option<Problem> {
    let nodes = &desired.cluster?.nodes;
    let has_worker = nodes
        .iter()
        .any(|it| it.is_ready() && !it.is_control_plane());
    let mut namespaces = BTreeSet::new();
    for diff in diffs.iter().filter(|it| !it.node.waives(Check::Health)) {
        let change = Change::of(desired, diff);
        // While no worker is ready, a webhook's pods may be waiting for this very node.
        let joins = diff.node.join_state == JoinState::Fresh && has_worker;
        namespaces
            .extend((change.control_plane || change.drains || joins).then_some("kube-system"));
        namespaces.extend((change.control_plane || change.drains).then_some("default"));
    }
    // An API that fails here fails the steps too, and they say more.
    let found = health::of_admission(&session.api, &Vec::from_iter(namespaces)).await;
    found.ok()?
}

/// A problem for each member that is not ready and whose kubelet's certificate has expired, which no step would mend.
async fn shut_out_kubelets(
    desired: &DesiredState<'_>,
    fleet: &Fleet<'_>,
    repair: bool,
) -> Vec<Problem> {
    // A renewal that a full etcd has stopped can only be finished by the run that makes room.
    let makes_room = repair && desired.cluster.is_some_and(|it| it.etcd_is_full);
    let check = async |node: &Node<'_>| {
        // A host that does not answer fails its own steps.
        let vitals = fleet.agent(node.id()).call(ReadVitals {}).await.ok()?;
        let own = vitals
            .certificates
            .iter()
            .find(|it| it.purpose == CertificateUse::KubeletClient)?;
        let state = Certificate::new(
            node.name.as_str(),
            own,
            clock::now_ahead_by(node.host.clock.0),
        )
        .state;
        let remedy = "run `kbundle certs --renew`, or leave it out with --exclude";
        (state == State::Expired).then(|| {
            Problem::new(
                Check::Certificates,
                "its kubelet's certificate has expired",
                remedy,
            )
            .on(&node.name)
        })
    };
    let down = desired
        .selected()
        .filter(|it| it.join_state == JoinState::Member && !it.worked())
        .filter(|it| !makes_room || it.facts().renewal.is_none());
    join_all(down.map(check))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// What was added to a manifest by hand, and would be lost when it is written anew, or be missing on a control plane that joins.
pub async fn hand_edits(
    desired: &DesiredState<'_>,
    diffs: &[NodeDiff<'_>],
    fleet: &Fleet<'_>,
) -> Vec<Problem> {
    let is_joined = desired.joining().any(Node::is_control_plane);
    let check = async |node: &Node<'_>| {
        let change = diffs
            .iter()
            .find(|diff| diff.node.id() == node.id())
            .map(|diff| Change::of(desired, diff))
            .unwrap_or_default();
        let restarted = Vec::from_iter(
            change
                .settings
                .iter()
                .flatten()
                .filter_map(|aspect| aspect.component()),
        );
        let matters =
            |component: &str| is_joined || change.control_plane || restarted.contains(&component);
        if !paths::COMPONENTS.into_iter().any(matters) {
            return Vec::new();
        }
        let problem = |cause: String, remedy: String| {
            Problem::new(Check::Manifests, cause, remedy).on(&node.name)
        };
        match static_pods::edits(desired, node, fleet.agent(node.id())).await {
            Err(error) => vec![problem(
                format!("{error:#}"),
                "put that right, so that its manifests can be checked for edits".to_owned(),
            )],
            Ok(edits) => {
                let lost = edits
                    .into_iter()
                    .filter(|edit| matters(&edit.component))
                    .filter_map(|edit| edit.unless_listed(desired));
                lost.map(|edit| problem(edit.describe(), edit.remedy()))
                    .collect()
            }
        }
    };
    join_all(
        desired
            .nodes
            .iter()
            .filter(|node| node.is_control_plane())
            .map(check),
    )
    .await
    .concat()
}

/// Why no cluster may be created now, although none was found.
fn init_blocker(desired: &DesiredState, fleet: &Fleet) -> Option<Problem> {
    if desired.cluster.is_some() || !fleet.blockers.is_empty() || !desired.problems.is_empty() {
        return None;
    }
    let problem = |cause: &str, remedy: &str| Some(Problem::new(Check::NoCluster, cause, remedy));
    let unreadable_ca = desired
        .inventory
        .cluster
        .ca
        .iter()
        // A backup has its own.
        .filter(|_| !desired.is_restore())
        .flat_map(|ca| [&ca.cert, &ca.key])
        .find_map(|path| Source::read(path).err());
    if fleet
        .absent
        .iter()
        .any(|absent| absent.host.role == Role::ControlPlane)
    {
        let remedy = "bring them up; if they are known to hold none, leave them out with --exclude";
        problem(
            "no cluster was found, but the control planes that did not answer may hold one",
            remedy,
        )
    } else if let Some(host) = fleet
        .hosts
        .iter()
        .find(|host| !host.selected && membership::ca_of(host).is_some())
    {
        problem(
            &format!(
                "{} holds a cluster that is unfinished or down",
                host.config.label()
            ),
            "include that host in the run, or bring its cluster up",
        )
    } else if fleet.hosts.iter().any(|host| !host.config.managed) {
        problem(
            "the control planes with managed = false are in no kubeadm cluster",
            "check their addresses, or let kbundle manage them",
        )
    } else if desired.init_node().is_none() {
        problem(
            "there is no cluster yet, and no control plane in this run to create one",
            "include a control plane",
        )
    } else {
        unreadable_ca.map(|error| Problem::new(Check::Ca, error, "correct `ca` under [cluster]"))
    }
}
