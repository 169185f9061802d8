//! `reboot`: takes the nodes through a script and a new boot, with the gates of an upgrade.

use std::time::SystemTime;

use anyhow::Context;
use futures_util::future::{join_all, try_join_all};
use kbundle_bundles::Digest;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::NodeDiff,
    model::{DesiredState, Intent, membership},
    plan::reboot::{self, Note, Target},
};
use kbundle_protocol::{AskForReboot, ReadBoot, Unfinished};

use super::apply::run_info;
use crate::{
    fleet::Access,
    kube::placement::Placement,
    observe::{
        bundles,
        survey::{Depth, survey},
    },
    operator::Error,
    runner::{Report, RunInfo, RunOptions, run_plan},
    session::{Session, with_hosts},
    steps::{
        ApplyContext,
        reboot::{RebootOptions, Rebooter},
    },
};

pub async fn reboot(
    access: &Access<'_>,
    options: &RebootOptions,
    control: RunOptions,
) -> Result<Report, Error> {
    with_hosts(access, !control.dry_run, async |session| {
        run(session, options, control).await
    })
    .await
}

async fn run(
    session: &Session<'_>,
    options: &RebootOptions,
    control: RunOptions,
) -> Result<Report, Error> {
    let (inventory, fleet) = (session.access.inventory, session.fleet);
    let cluster = session.cluster().await?;
    // It may be the one that the last run rebooted.
    session.refuse(fleet.unreachable())?;
    let (source, ids) = bundles::of_members(session).await?;
    let intent = Intent::InspectOnly(&ids);
    let desired = DesiredState::new(
        &source.lock,
        inventory,
        None,
        &fleet.hosts,
        Some(&cluster),
        intent,
    );
    let (mut diffs, mut blockers) = session
        .look(survey(Depth::Sizes, &desired, fleet, &source))
        .await?;
    blockers.extend(desired.problems.iter().cloned());
    blockers.extend(desired.selected().filter_map(reboot::blocker));
    blockers.extend(
        ids.iter()
            .filter_map(|&id| membership::lost_data(&fleet.hosts[id])),
    );
    session.refuse(blockers)?;

    let script = options.script.as_ref().map(Digest::of);
    // With --if-needed, the OS says whether a node is done.
    let note = |diff: &NodeDiff| {
        Note::of(diff.node, script, SystemTime::now())
            .filter(|it| !(options.if_needed && it.is_done))
    };
    if options.if_needed {
        let is_due = async |diff: &NodeDiff<'_>| {
            if note(diff).is_some() || diff.node.is_midway(Unfinished::Return) {
                return Ok(true);
            }
            let answer = fleet.agent(diff.node.id()).call(AskForReboot {}).await;
            let remedy = "install dnf's core plugins, or leave --if-needed out";
            answer.map_err(|error| Problem::new(Check::Inspect, error, remedy).on(&diff.node.name))
        };
        let answers = session.look(join_all(diffs.iter().map(is_due))).await?;
        session.refuse(answers.iter().filter_map(|it| it.clone().err()))?;
        let mut answers = answers.into_iter().flatten();
        diffs.retain(|_| answers.next() == Some(true));
    }
    session.guard(find_pods(session, &mut diffs)).await?;
    session.refuse(diffs.iter().flat_map(|it| it.drain_blockers(&desired)))?;
    let target = async |diff| {
        let diff: &NodeDiff = diff;
        let boot = fleet.agent(diff.node.id()).call(ReadBoot {}).await;
        let boot = boot.with_context(|| format!("on {}", diff.node.name))?;
        anyhow::Ok(Target {
            diff,
            boot,
            note: note(diff),
        })
    };
    let targets = session
        .guard(try_join_all(diffs.iter().map(target)))
        .await?;

    let plan = reboot::plan(&desired, &targets, script.is_some());
    let mut run_info = RunInfo {
        to: None,
        ..run_info("reboot", &source, &desired, &diffs)
    };
    run_info.inputs += &format!(" {script:?}");
    let context = ApplyContext::new(&desired, &diffs, session, &source, control.verbosity);
    let rebooter = Rebooter {
        access: session.access,
        run: &context,
        options,
    };
    let mut report = run_plan(session, control, run_info, &plan, &rebooter).await?;
    report.left.extend(context.unproven.take().into_values());
    Ok(report)
}

async fn find_pods(session: &Session<'_>, diffs: &mut [NodeDiff<'_>]) -> anyhow::Result<()> {
    let names = Vec::from_iter(diffs.iter().map(|it| it.node.name.as_str()));
    let placement = Placement::read(&session.api).await?.expecting(&names);
    placement
        .plan_drains(&session.api, &mut Vec::from_iter(diffs))
        .await
}
