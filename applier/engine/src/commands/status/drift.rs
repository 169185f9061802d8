//! How hosts differ from the bundle that each runs, and from the inventory.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::NodeDiff,
    kube::ClusterState,
    model::{DesiredState, HostHealth, Intent, ObservedHost, Runtime},
    render::{artifacts, labels_and_taints, mirrors::needs_consent},
    text,
};
use kbundle_protocol::{Damage, PartKind, Secret};

use super::probes::{self, Findings};
use crate::{
    bundle_source::BundleSource,
    kube::api::Api,
    observe::survey::{self, Depth, survey},
    session::Session,
};

const APPLY: &str = "run `kbundle apply`; its --dry-run shows what would change";

/// The bundles that the hosts run, and a problem for each host whose bundle is not to be had.
pub async fn sources(
    session: &Session<'_>,
    hosts: &[HostHealth<'_>],
) -> (Vec<BundleSource<'static>>, Vec<Problem>) {
    let bundle = |health: &HostHealth| health.host.facts.receipt.bundle;
    let (mut sources, mut problems) = (Vec::new(), Vec::new());
    for id in hosts.iter().filter_map(bundle).collect::<BTreeSet<_>>() {
        let why = match BundleSource::stored(session.fleet, id).await {
            Ok(Some(source)) => {
                sources.push(source);
                continue;
            }
            Ok(None) => "no host keeps its list of contents".to_owned(),
            Err(error) => format!("{error:#}"),
        };
        let cause = format!("it was not compared with bundle {}: {why}", id.short());
        let problem = Problem::new(Check::Bundle, cause, "run `kbundle stage` with that bundle");
        problems.extend(
            hosts
                .iter()
                .filter(|health| bundle(health) == Some(id))
                .map(|health| problem.clone().on(&health.name)),
        );
    }
    (sources, problems)
}

pub async fn find(
    session: &Session<'_>,
    hosts: &[HostHealth<'_>],
    sources: &[BundleSource<'_>],
    cluster: Option<&ClusterState>,
    api: &Api<'_>,
) -> Findings {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let Findings {
        mut problems,
        mut notes,
    } = Findings::default();
    // Without it, only containerd's configuration cannot be compared.
    let password = match cluster {
        Some(_) => fleet.registry_password(inventory).await.ok(),
        None => None,
    };
    for source in sources {
        let runs_it = |health: &&HostHealth| {
            health.host.selected
                && health.host.has_joined()
                && health.host.facts.receipt.bundle == Some(source.id)
        };
        let hosts: Vec<_> = hosts.iter().filter(runs_it).collect();
        match cluster {
            Some(cluster) => {
                let found = compare(session, &hosts, source, cluster, api, password.as_ref()).await;
                problems.extend(found.problems);
                notes.extend(found.notes);
            }
            None => problems.extend(
                join_all(hosts.iter().map(|health| rehash(session, health, source)))
                    .await
                    .into_iter()
                    .flatten(),
            ),
        }
    }
    Findings { problems, notes }
}

/// Hashes a host's installed programs and reports damage. It needs no cluster.
async fn rehash(
    session: &Session<'_>,
    health: &HostHealth<'_>,
    source: &BundleSource<'_>,
) -> Option<Problem> {
    let ObservedHost {
        config: listed,
        facts,
        platform,
        ..
    } = health.host;
    let problem = match Runtime::of(listed, facts) {
        Ok(runtime) => {
            let generation = artifacts::generation(&source.lock, listed, *platform, &runtime);
            match survey::find(
                session.fleet.agent(health.host.id),
                generation,
                false,
                Vec::new(),
            )
            .await
            {
                Ok(damage) => damaged(&damage)?,
                Err(error) => Problem::new(Check::Inspect, error, "check the host's disk"),
            }
        }
        Err(problem) => problem,
    };
    Some(problem.on(&health.name))
}

async fn compare(
    session: &Session<'_>,
    hosts: &[&HostHealth<'_>],
    source: &BundleSource<'_>,
    cluster: &ClusterState,
    api: &Api<'_>,
    password: Option<&Option<Secret>>,
) -> Findings {
    let ids = Vec::from_iter(hosts.iter().map(|health| health.host.id));
    let desired = DesiredState::new(
        &source.lock,
        session.access.inventory,
        password.and_then(Option::as_ref),
        &session.fleet.hosts,
        Some(cluster),
        Intent::InspectOnly(&ids),
    );
    let (
        Findings {
            problems: failed,
            mut notes,
        },
        (diffs, mut problems),
    ) = futures_util::join!(
        probes::of_nodes(&desired, session.fleet, api),
        survey(Depth::Programs, &desired, session.fleet, source)
    );
    problems.extend(failed);
    problems.extend(desired.problems.iter().cloned());
    for diff in &diffs {
        let found = differences(&desired, diff, password.is_some());
        notes.extend(diff.awaits_consent().then(|| format!("{}'s containerd does not ask the node's own registry first: `kbundle apply` offers that.", diff.node.name)));
        problems.extend(found.into_iter().map(|problem| problem.on(&diff.node.name)));
    }
    Findings { problems, notes }
}

fn differences(desired: &DesiredState, diff: &NodeDiff, knows_password: bool) -> Vec<Problem> {
    let findings = &diff.findings;
    let mut found = Vec::from_iter(damaged(&diff.damage));
    let counts = |part: &PartKind, is_foreign: bool| match part {
        PartKind::RootKubeconfig => !is_foreign,
        PartKind::Containerd => knows_password,
        &kind => !needs_consent(diff.node, kind),
    };
    let parts = findings
        .drift
        .iter()
        .filter(|(part, drift)| counts(part, !drift.foreign.is_empty()));
    let mut changes: Vec<_> = parts.flat_map(|(_, drift)| drift.describe()).collect();
    if let Some(object) = diff.node.object {
        match labels_and_taints::too_new(object) {
            Some(problem) => found.push(problem),
            None => {
                let update = labels_and_taints::update(desired, diff.node, object);
                changes.extend(update.into_iter().flat_map(|it| it.changes));
            }
        }
    }
    if !changes.is_empty() {
        let cause = format!(
            "it differs from the inventory, which calls for:\n{}",
            changes.join("\n")
        );
        found.push(Problem::new(Check::Drift, cause, APPLY));
    }
    let packages = findings
        .missing_packages
        .iter()
        .map(|name| format!("install {name}"));
    let extras: Vec<_> = packages.chain(findings.file_changes.clone()).collect();
    if !extras.is_empty() {
        found.push(Problem::new(
            Check::Drift,
            format!(
                "it differs from the bundle, which calls for:\n{}",
                extras.join("\n")
            ),
            APPLY,
        ));
    }
    if !findings.missing_images.is_empty() {
        let cause = format!(
            "not imported, pinned and served: {}",
            findings.missing_images.join(", ")
        );
        found.push(Problem::new(Check::Images, cause, APPLY));
    }
    if !findings.missing_blobs.is_empty() {
        let cause = format!(
            "its store lacks {}",
            text::count(findings.missing_blobs.len(), "file")
        );
        found.push(Problem::new(Check::Store, cause, APPLY));
    }
    found
}

fn damaged(damage: &Damage) -> Option<Problem> {
    let files = damage
        .files
        .iter()
        .map(|path| format!("{} has changed or is gone", path.display()));
    let units = damage
        .units
        .iter()
        .map(|unit| format!("{unit} runs a program that has changed"));
    let lines: Vec<_> = files.chain(units).collect();
    (!lines.is_empty()).then(|| {
        Problem::new(
            Check::Damage,
            lines.join("\n"),
            "run `kbundle apply --repair`",
        )
    })
}
