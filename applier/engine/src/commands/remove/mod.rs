//! `remove`: takes nodes out of a cluster that goes on. The Node goes last, so it shows a later run what is left to do.

mod steps;

use std::net::SocketAddr;

use anyhow::Result;
use kbundle_planner::{
    kube::ClusterState,
    model::{Intent, KUBELET_PORT},
    plan::{
        Reroute,
        remove::{Target, harm, plan, stays, warnings},
        reset::erasures,
    },
};
use kbundle_protocol::TryConnect;
use steps::Remover;

use super::reroute;
use crate::{
    fleet::Access,
    kube::{
        placement::{Placement, Stranded},
        quorum,
    },
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
};

pub struct Removal {
    /// Nodes' names or addresses.
    pub names: Vec<String>,
    pub drain: bool,
    /// Go on although volumes have their data on these nodes.
    pub abandon_volumes: bool,
    pub control: RunOptions,
}

pub async fn remove(access: &Access<'_>, removal: &Removal) -> Result<Report, Error> {
    with_hosts(access, !removal.control.dry_run, async |session| {
        run(session, removal).await
    })
    .await
}

async fn run(session: &Session<'_>, removal: &Removal) -> Result<Report, Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let cluster = session.cluster().await?;
    let (mut targets, mut problems) = (Vec::<Target>::new(), Vec::new());
    for who in &removal.names {
        match Target::find(who, inventory, &fleet.hosts, &cluster) {
            Ok(target) if targets.iter().any(|other| other.name == target.name) => {}
            Ok(target) => targets.push(target),
            Err(problem) => problems.push(problem),
        }
    }
    let mut voters = Vec::new();
    if targets.iter().any(|target| !target.members.is_empty()) {
        voters = session.guard(quorum::voters(&session.api)).await?;
    }
    targets
        .iter()
        .filter_map(|target| target.reached)
        .for_each(|host| session.api.forget(host));
    problems.extend(harm(
        &targets,
        &cluster,
        &voters,
        session.api.current().is_some(),
    ));
    if problems.is_empty() {
        session.guard(find_losses(session, &mut targets)).await?;
        problems.extend(
            targets
                .iter()
                .filter(|_| !removal.abandon_volumes)
                .filter_map(Target::volume_problem),
        );
    }
    session.refuse(problems)?;
    // etcd can spare a healthy member only once it no longer counts the dead ones.
    targets.sort_by_key(|target| {
        voters.iter().any(|voter| {
            voter.healthy
                && target
                    .members
                    .iter()
                    .any(|member| member.id == voter.member.id)
        })
    });

    let (reroutes, drained) = session
        .guard(async {
            let drained = if removal.drain {
                with_a_kubelet(session, &targets).await?
            } else {
                Vec::new()
            };
            anyhow::Ok((reroutes(session, &targets, &cluster).await?, drained))
        })
        .await?;
    let to_drain = targets.iter().filter(|it| drained.contains(&&*it.name));
    session.refuse(to_drain.flat_map(|it| it.drain_blockers.clone()))?;
    let mut plan = plan(&targets, &drained, &reroutes);
    plan.warnings = warnings(&targets, &reroutes, &cluster);
    // A host that is cleaned keeps no record.
    let hosts = targets.iter().map(|target| (target.name.clone(), None));
    let run_info = RunInfo {
        command: "remove",
        cluster: cluster.config["clusterName"]
            .as_str()
            .unwrap_or_default()
            .to_owned(),
        from: Vec::new(),
        to: None,
        inputs: String::new(),
        hosts: hosts
            .chain(reroutes.iter().map(|it| (it.name.clone(), Some(it.host))))
            .collect(),
    };
    run_plan(
        session,
        removal.control,
        run_info,
        &plan,
        &Remover {
            session,
            targets: &targets,
            drained: &drained,
            turns: Default::default(),
        },
    )
    .await
}

/// What goes with each node.
async fn find_losses(session: &Session<'_>, targets: &mut [Target<'_>]) -> Result<()> {
    let placement = Placement::read(&session.api).await?;
    let names = Vec::from_iter(targets.iter().map(|target| target.name.clone()));
    for target in targets {
        if let Some(host) = target.reached {
            target.erasures = erasures(&session.fleet.hosts[host], session.access.inventory);
        }
        if let Some(object) = target.object {
            let node_pods = placement
                .node_pods(&session.api, &target.name, Stranded::Leave)
                .await?;
            target.volumes =
                placement.local_volumes(object, &node_pods, |node| !names.contains(&node.name));
            target.lost_with_pods = node_pods.describe();
            if let Some(host) = target.reached {
                target.drain_blockers = node_pods.blockers(&session.fleet.hosts[host].config);
            }
        }
    }
    Ok(())
}

/// The targets whose kubelet answers, and so can be drained. Ready is not enough: it outlasts a dead host.
async fn with_a_kubelet<'a>(
    session: &Session<'_>,
    targets: &'a [Target<'a>],
) -> Result<Vec<&'a str>> {
    let kubelet = |target: &Target| {
        let ip = *target
            .object
            .filter(|object| object.is_ready())?
            .internal_ips
            .first()?;
        Some(SocketAddr::new(ip, KUBELET_PORT).to_string())
    };
    let probe = TryConnect {
        targets: targets.iter().filter_map(kubelet).collect(),
    };
    let silent = session.api.agent()?.call(probe).await?;
    let answers =
        |target: &&Target| kubelet(target).is_some_and(|address| !silent.contains_key(&address));
    Ok(targets
        .iter()
        .filter(answers)
        .map(|target| &*target.name)
        .collect())
}

async fn reroutes(
    session: &Session<'_>,
    targets: &[Target<'_>],
    cluster: &ClusterState,
) -> Result<Vec<Reroute>> {
    if targets.iter().all(|target| target.object.is_none()) {
        return Ok(Vec::new());
    }
    let mut after = cluster.clone();
    after.nodes.retain(|node| stays(node, targets));
    let mut reroutes = reroute::compute(session, &after, Intent::Remove).await?;
    reroutes.retain(|it| after.node(&it.name).is_some());
    Ok(reroutes)
}
