//! `certs --renew`.

use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    kube::ApiEndpoint,
    model::membership,
    plan::renew::{Target, blockers, plan, targets},
};

use crate::{
    fleet::Access,
    observe::vitals,
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::renewal::{Renewal, settings},
};

pub async fn renew_certificates(access: &Access<'_>, control: RunOptions) -> Result<Report, Error> {
    with_hosts(access, !control.dry_run, async |session| {
        renew(session, control).await
    })
    .await
}

async fn renew(session: &Session<'_>, control: RunOptions) -> Result<Report, Error> {
    let look = async {
        let (hosts, missed) = vitals::hosts(session).await;
        let servers = vitals::api_servers(session, &hosts).await;
        let cluster = vitals::cluster(session, &vitals::ready_api(session, &servers)).await;
        (hosts, missed, servers, cluster)
    };
    let (hosts, missed, servers, cluster) = session.look(look).await?;
    // A cluster that cannot be read may be the very reason for this run.
    let cluster = match cluster {
        Err(problem) if problem.is(Check::OtherCluster) => return Err(problem.into()),
        cluster => cluster.ok().flatten(),
    };
    let ready: Vec<ApiEndpoint> = servers.into_values().flatten().collect();
    let targets = targets(&hosts, &ready);
    let mut blockers: Vec<_> = targets.iter().flat_map(blockers).collect();
    if targets.is_empty() {
        let cause = "no host that answered is a node that kbundle manages";
        blockers.push(Problem::new(
            Check::NoCluster,
            cause,
            "check the inventory, --limit and --exclude",
        ));
    }
    if !blockers.is_empty() || !session.fleet.blockers.is_empty() {
        return Err(session.blocked(blockers));
    }

    let is_down = ready.is_empty();
    let mut plan = plan(&targets, ready);
    let left_out = hosts.iter().filter(|health| !health.host.config.managed);
    plan.warnings.extend(left_out.map(|health| {
        format!(
            "{}: it has managed = false, so its certificates stay as they are",
            health.name
        )
    }));
    if hosts
        .iter()
        .any(|health| health.host.selected && health.host.facts.renewal.is_some())
    {
        plan.warnings.push(
            "this finishes a renewal that was cut off, and passes over the hosts that are done"
                .to_owned(),
        );
    }
    let settings = settings(session.access.inventory, cluster.as_ref());
    let name = membership::cluster_name(&session.fleet.hosts);
    let run_info = RunInfo {
        command: "certs --renew",
        cluster: name.unwrap_or("the cluster").to_owned(),
        from: Vec::new(),
        to: None,
        inputs: settings.to_string(),
        hosts: targets
            .iter()
            .map(|target| (target.health.name.clone(), Some(target.health.host.id)))
            .collect(),
    };
    let renewal = Renewal {
        fleet: session.fleet,
        api: &session.api,
        inventory: session.access.inventory,
        operator: &session.access.operator,
        targets: &targets,
        settings,
        is_down,
        made_tokens: &Default::default(),
    };
    let mut report = run_plan(session, control, run_info, &plan, &renewal).await?;
    let moved =
        |it: &Target| Some(membership::changed_address(it.health.host)?.on(&it.health.name));
    report
        .failures
        .extend(Problem::merged(targets.iter().filter_map(moved)));
    report.failures.splice(..0, Problem::merged(missed));
    Ok(report)
}
