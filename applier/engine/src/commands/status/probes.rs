//! Whether the cluster does its work: the probe on each node, and the trouble that the API shows.

use std::time::Duration;

use futures_util::{future::join_all, join};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::health::Scope,
    diff::static_pods::AgainstInventory,
    kube::{ClusterState, objects::List},
    model::{DesiredState, Node},
};

use crate::{
    fleet::Fleet,
    kube::{api::Api, path},
    observe::{health, static_pods},
    probe::{self, Probe},
};

/// Only a node that fails takes so long.
const PROBE_TIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Findings {
    pub problems: Vec<Problem>,
    pub notes: Vec<String>,
}

/// Probes the selected nodes, and compares their manifests with the cluster's configuration.
pub async fn of_nodes(desired: &DesiredState<'_>, fleet: &Fleet<'_>, api: &Api<'_>) -> Findings {
    // One that is down has been reported as that.
    let probed = desired
        .selected()
        .filter(|node| node.worked() && !node.waives(Check::Probe));
    let probed = Vec::from_iter(probed);
    let first = probed
        .iter()
        .find(|node| node.is_control_plane())
        .map(|node| node.id());
    let probe = async |node| {
        let mut probe = Probe::new(desired, fleet, api, node, PROBE_TIME);
        probe.schedules = Some(node.id()) == first;
        (node, probe.run().await)
    };
    let compare = async |node: &Node<'_>| {
        let problems = match static_pods::edits(desired, node, fleet.agent(node.id())).await {
            Ok(edits) => Vec::from_iter(
                edits
                    .iter()
                    .map(|edit| Problem::new(Check::Manifests, edit.describe(), edit.remedy())),
            ),
            Err(error) => vec![Problem::new(
                Check::Manifests,
                error,
                "put that right, so that they can be compared",
            )],
        };
        Vec::from_iter(problems.into_iter().map(|problem| problem.on(&node.name)))
    };
    let compared = desired
        .selected()
        .filter(|node| !node.waives(Check::Manifests));
    let (probes, edits) = join!(
        join_all(probed.into_iter().map(probe)),
        join_all(compared.map(compare))
    );
    let mut found = Findings {
        problems: edits.concat(),
        notes: Vec::new(),
    };
    for (node, outcome) in probes {
        match outcome {
            Err(error) => found.problems.push(probe::problem(&error).on(&node.name)),
            Ok(gap) => found
                .notes
                .extend(gap.map(|gap| format!("{} was not probed: {gap}", node.name))),
        }
    }
    found
}

pub async fn of_cluster(
    desired: &DesiredState<'_>,
    api: &Api<'_>,
    cluster: &ClusterState,
    is_covered: impl Fn(&str) -> bool,
) -> Findings {
    let nodes = cluster
        .nodes
        .iter()
        .filter(|node| is_covered(&node.name))
        .collect();
    let scope = Scope {
        nodes,
        addons: desired
            .enabled_addons()
            .filter(|it| !desired.holds_addon(&it.name))
            .collect(),
        all_pods: true,
    };
    let policies = path::all::<NetworkPolicy>().limit(1);
    let policies = api.get::<List<serde_json::Value>>(&policies);
    let (problems, policies) = join!(health::find(desired, api, cluster, &scope), policies);
    let is_enforced = !desired.settings.has_default_network()
        || desired.enabled_addons().any(|addon| addon.network_policy);
    let mut components = cluster
        .components
        .iter()
        .filter_map(kbundle_protocol::StaticPod::of);
    let notes = [
        (
            !is_enforced && policies.is_ok_and(|it| !it.items.is_empty()),
            "The cluster has a NetworkPolicy, and its pod network enforces none.",
        ),
        (
            !components.any(|pod| pod.flag("encryption-provider-config").is_some())
                && !cluster.components.is_empty(),
            "Secrets are not encrypted at rest: `kbundle rotate secrets-key` turns that on.",
        ),
    ];
    Findings {
        problems: problems.unwrap_or_else(|error| {
            vec![Problem::new(
                Check::Api,
                error,
                "check the load on the control planes, and their disks",
            )]
        }),
        notes: notes
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, note)| note.to_owned())
            .collect(),
    }
}
