//! `readdress`: moves nodes to the addresses that they have now.

use kbundle_manifests::{Check, inventory::Role};
use kbundle_planner::{
    Problem,
    checks::{
        floating_ip,
        readdress::{takes_anothers_address, unfinished},
    },
    kube::ClusterState,
    model::{Certificate, DesiredState, Intent, ObservedHost, State},
    plan::{readdress, renew::RENEW},
};
use kbundle_protocol::{CertificateUse, ReadVitals};

use super::apply::run_info;
use crate::{
    bundle_source::BundleSource,
    fleet::Access,
    observe::{
        survey::{Depth, survey},
        vitals,
    },
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::{ApplyContext, backup, readdress::Mover},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Half {
    Move,
    Settle,
}

pub async fn readdress(access: &Access<'_>, control: RunOptions) -> Result<Report, Error> {
    // A dry run takes the lock too, since it may have to read the cluster's settings from a member's data.
    let mut report = with_hosts(access, true, async |session| {
        run(session, Half::Move, control).await
    })
    .await?;
    if control.dry_run
        || report.steps.is_empty()
        || !report.failed_steps.is_empty()
        || report.failures.iter().any(|it| it.is(Check::Interrupted))
    {
        return Ok(report);
    }
    let control = control.continuing();
    match with_hosts(access, true, async |session| {
        run(session, Half::Settle, control).await
    })
    .await
    {
        Ok(second) => {
            report = Report {
                digest: report.digest,
                ..second
            }
        }
        Err(stop) => report.failures.extend(stop.into_failures(Check::Address)),
    }
    Ok(report)
}

async fn run(session: &Session<'_>, half: Half, control: RunOptions) -> Result<Report, Error> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    session.refuse(
        fleet
            .hosts
            .iter()
            .filter(|it| it.is_moving())
            .filter_map(|host| Some(unfinished(host)?.on(host.name(inventory)))),
    )?;
    if half == Half::Move && fleet.hosts.iter().any(ObservedHost::is_moving) {
        session.refuse(session.look(expired_certificates(session)).await?)?;
    }
    let (cluster, is_live) = match half {
        Half::Move => find_cluster(session).await?,
        Half::Settle => (session.cluster().await?, true),
    };
    let sources = sources(session).await?;
    let password = session.guard(fleet.registry_password(inventory)).await?;
    let states = Vec::from_iter(sources.iter().map(|it| {
        DesiredState::new(
            &it.lock,
            inventory,
            password.as_ref(),
            &fleet.hosts,
            Some(&cluster),
            Intent::Readdress,
        )
    }));
    let (source, desired) = (&sources[0], &states[0]);
    let (mut diffs, mut blockers) = (Vec::new(), desired.problems.clone());
    // Each node keeps the bundle that it runs.
    for (source, desired) in sources.iter().zip(&states) {
        let (found, problems) = session
            .look(survey(Depth::Sizes, desired, fleet, source))
            .await?;
        diffs.extend(
            found
                .into_iter()
                .filter(|it| it.node.facts().receipt.bundle == Some(source.id)),
        );
        blockers.extend(problems);
    }
    diffs.sort_by_key(|it| it.node.id());
    if !fleet.hosts.iter().any(ObservedHost::is_moving) {
        diffs.clear();
    }
    let restores_etcd = half == Half::Move && (!is_live || takes_anothers_address(desired));
    if half == Half::Move {
        blockers.extend(floating_ip::check(desired));
        blockers.extend(
            session
                .guard(obstacles_to_moving(session, desired, restores_etcd))
                .await?,
        );
    }
    session.refuse(blockers)?;

    let plan = match half {
        Half::Move if diffs.is_empty() => Default::default(),
        Half::Move => readdress::moves(&diffs, restores_etcd),
        Half::Settle => readdress::settles(desired, &diffs, source.id),
    };
    let run_info = RunInfo {
        to: None,
        ..run_info("readdress", source, desired, &diffs)
    };
    let run = &ApplyContext::new(desired, &diffs, session, source, control.verbosity);
    let mut report = run_plan(session, control, run_info, &plan, &Mover::new(run)).await?;
    report.left.extend(run.unproven.take().into_values());
    let unprobed = diffs
        .iter()
        .filter(|it| it.node.facts().receipt.bundle != Some(source.id));
    report.left.extend(unprobed.map(|it| {
        format!(
            "{} runs another bundle, and is not proven: run `kbundle apply`",
            it.node.name
        )
    }));
    let lacks_it = |host: &ObservedHost| {
        host.is_control_plane() && host.facts.floating_ip != inventory.cluster.floating_ip
    };
    if fleet.hosts.iter().any(lacks_it) {
        report
            .left
            .push("the floating IP has yet to change: run `kbundle apply`".to_owned());
    }
    report.note_unreachable(fleet);
    Ok(report)
}

/// The bundles that the members run, of which there is at least one. A control plane's comes first.
async fn sources(session: &Session<'_>) -> Result<Vec<BundleSource<'static>>, Error> {
    let mut members = Vec::from_iter(
        session
            .fleet
            .hosts
            .iter()
            .filter(|it| it.selected && it.has_joined()),
    );
    members.sort_by_key(|it| !it.is_control_plane());
    let mut sources: Vec<BundleSource> = Vec::new();
    for host in members {
        let id = host.facts.receipt.bundle;
        if sources.iter().any(|it| Some(it.id) == id) {
            continue;
        }
        let stored = match id {
            Some(id) => {
                session
                    .guard(BundleSource::stored(session.fleet, id))
                    .await?
            }
            None => None,
        };
        let remedy = "give it its former address, and run `kbundle apply`; or replace it, with `kbundle remove`";
        let unknown = || {
            Problem::new(Check::Bundle, "nothing shows which bundle it runs", remedy)
                .on(host.name(session.access.inventory))
        };
        sources.push(stored.ok_or_else(unknown)?);
    }
    if sources.is_empty() {
        Err(session.no_cluster())
    } else {
        Ok(sources)
    }
}

/// A blocker for each host whose certificates have expired, so that neither etcd nor the API can be read.
async fn expired_certificates(session: &Session<'_>) -> Vec<Problem> {
    let (hosts, _) = vitals::hosts(session).await;
    let has_lapsed =
        |it: &Certificate| it.purpose == CertificateUse::ControlPlane && it.state == State::Expired;
    let expired = hosts
        .iter()
        .filter(|it| it.host.selected && it.certificates.iter().any(has_lapsed));
    expired
        .map(|it| {
            Problem::new(Check::Certificates, "its certificates have expired", RENEW).on(&it.name)
        })
        .collect()
}

/// The cluster's state, and whether it came from the API. Otherwise it has only the settings.
async fn find_cluster(session: &Session<'_>) -> Result<(ClusterState, bool), Error> {
    let (fleet, inventory) = (session.fleet, session.access.inventory);
    let mut moving = fleet
        .hosts
        .iter()
        .filter(|it| it.is_control_plane() && it.is_moving())
        .peekable();
    if moving.peek().is_none() {
        return Ok((session.cluster().await?, true));
    }
    for host in moving.filter(|host| {
        host.facts
            .kubernetes
            .api_server
            .is_none_or(|it| !host.has_address(it.ip()))
    }) {
        session.api.forget(host.id);
    }
    if session.look(session.api.serves()).await? {
        return Ok((session.cluster().await?, true));
    }
    let Some(host) = fleet.hosts.iter().find(|it| backup::has_data(it)) else {
        let remedy = "with an external etcd, move the control planes one at a time; if the data is lost, run `kbundle restore`";
        return Err(session.blocked(vec![Problem::new(
            Check::EtcdData,
            "the API does not serve, and no control plane has etcd's data",
            remedy,
        )]));
    };
    let read = session.guard(async {
        let made = backup::salvage(fleet, inventory, host, None).await?;
        backup::fetch(fleet.agent(host.id), &made.path).await
    });
    let read = read.await;
    backup::drop_fetched(session).await;
    Ok((read?.state(), false))
}

async fn obstacles_to_moving(
    session: &Session<'_>,
    desired: &DesiredState<'_>,
    restores_etcd: bool,
) -> anyhow::Result<Vec<Problem>> {
    let (fleet, mut found) = (session.fleet, Vec::new());
    for node in desired
        .selected()
        .filter(|it| it.is_control_plane() && (restores_etcd || it.host.is_moving()))
    {
        let vitals = fleet.agent(node.id()).call(ReadVitals {}).await?;
        found.extend(vitals.missing_keys.first().map(|key| {
            Problem::new(
                Check::CaKey,
                format!("it needs new certificates, and has no {}", key.display()),
                "put the key there for this run",
            )
            .on(&node.name)
        }));
        if node
            .host
            .former_ips()
            .iter()
            .any(|ip| desired.settings.endpoint.host.parse() == Ok(*ip))
        {
            let cause = "its former address is the cluster's endpoint, which cannot change";
            found.push(
                Problem::new(Check::Endpoint, cause, "keep that address on it").on(&node.name),
            );
        }
    }
    if restores_etcd {
        let busy = fleet
            .hosts
            .iter()
            .filter(|it| it.is_control_plane() && unfinished(it).is_some());
        for host in busy {
            let cause = format!(
                "etcd's members can only move together, and another change to {} is unfinished",
                host.config.label()
            );
            let remedy = "give it its former address, and finish that with `kbundle apply`; or use `kbundle restore --from-host`";
            let moving = desired.selected().filter(|it| it.host.is_moving());
            found.extend(
                moving.map(|it| Problem::new(Check::Unfinished, &cause, remedy).on(&it.name)),
            );
        }
        let absent = fleet
            .absent
            .iter()
            .map(|it| it.host)
            .filter(|it| it.role == Role::ControlPlane)
            .map(|it| it.label());
        let unfit = fleet
            .hosts
            .iter()
            .filter(|it| it.is_control_plane() && !backup::has_data(it))
            .map(|it| it.config.label());
        let remedy = "bring it up with its data; if it is lost, use `kbundle restore --from-host`, which also takes the new addresses";
        found.extend(absent.chain(unfit).map(|name| {
            Problem::new(
                Check::Quorum,
                "etcd's members can only move together, and this one is missing",
                remedy,
            )
            .on(name)
        }));
    }
    Ok(found)
}
