//! Takes a plan from review to record: its digest, the operator's consent, the run, and the hosts' note of it.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use kbundle_bundles::Digest;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::bundle::BundleInUse,
    model::HostId,
    plan::{self, Plan, StepId, StepSummary, Work},
    text,
};
use kbundle_protocol::{NoteRun, RunRecord, RunResult};
use serde::Serialize;

use super::{
    consent::consent,
    operation::Executor,
    schedule::{self, State},
};
use crate::{
    clock,
    fleet::Fleet,
    operator::{Error, Event, interruption},
    session::Session,
};

/// How long the end of a run waits for hosts, after Ctrl-C too.
const CLEANUP_TIME: Duration = Duration::from_secs(15);

/// The operator's say over a plan.
#[derive(Debug, Clone, Copy, Default)]
pub struct RunOptions {
    pub dry_run: bool,
    /// Take disruptive steps without asking.
    pub yes: bool,
    /// Run the plan only if it has this digest.
    pub expected_plan: Option<Digest>,
    pub verbosity: u8,
}

impl RunOptions {
    /// For the later plans of a command whose first had the operator's consent.
    pub(crate) fn continuing(self) -> Self {
        Self {
            yes: true,
            expected_plan: None,
            ..self
        }
    }
}

/// What a plan is about.
pub struct RunInfo {
    pub command: &'static str,
    pub cluster: String,
    pub from: Vec<BundleInUse>,
    pub to: Option<BundleInUse>,
    /// Whatever else decides what the steps do, and does not show in them.
    pub inputs: String,
    /// The node's name of each host that the run covers, and its place in the fleet if it is to keep a record.
    pub hosts: Vec<(String, Option<HostId>)>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub cluster: String,
    pub bundle: Option<Digest>,
    /// The hosts that the run covered.
    pub hosts: Vec<String>,
    /// The plan's digest.
    pub digest: Digest,
    pub steps: Vec<StepSummary>,
    pub failures: Vec<Problem>,
    pub deliveries: Vec<Delivered>,
    /// The bundles that the hosts ran, and the one that the run brings.
    pub from: Vec<BundleInUse>,
    pub to: Option<BundleInUse>,
    /// What needs consent besides the disruptive steps.
    pub concerns: Vec<String>,
    /// What the run has left undone or unproven, although nothing failed.
    pub left: Vec<String>,
    #[serde(skip)]
    pub failed_steps: Vec<StepId>,
}

impl Report {
    /// Whether something is left that the same command would take up.
    pub(crate) fn is_unfinished(&self) -> bool {
        let is_cut = |it: &Problem| it.is(Check::Interrupted) || it.is(Check::Connect);
        !self.failed_steps.is_empty() || self.failures.iter().any(is_cut)
    }

    /// Lists the hosts that did not answer first among the failures.
    pub(crate) fn note_unreachable(&mut self, fleet: &Fleet) {
        self.failures
            .splice(..0, Problem::merged(fleet.unreachable()));
    }

    /// The lines that a plan begins with: the bundles that run, and the one that will.
    pub fn bundles(&self) -> String {
        let Some(next) = &self.to else {
            return String::new();
        };
        let running = match &self.from[..] {
            [] => "no bundle".to_owned(),
            all => Vec::from_iter(all.iter().map(ToString::to_string)).join("\n  and "),
        };
        format!("Runs now: {running}\nTo come:  {next}\n")
    }
}

/// Step failures, and Ctrl-C during the run, are in the report.
pub async fn run_plan<T: Work>(
    session: &Session<'_>,
    control: RunOptions,
    run_info: RunInfo,
    plan: &Plan<T>,
    executor: &impl Executor<T>,
) -> Result<Report, Error> {
    let operator = &session.access.operator;
    plan.warnings
        .iter()
        .for_each(|warning| operator.show(Event::Warning(warning)));
    let steps = plan.summaries(|id, step| {
        let operation = executor.operation(id, step);
        (operation.name, operation.title)
    });
    let RunInfo {
        command,
        cluster,
        from,
        to,
        inputs,
        hosts,
    } = run_info;
    let bundle = to.as_ref().map(|it| it.id);
    let digest = plan::digest(
        &steps,
        &format!("{command} {cluster} {} {inputs}", serde_json::json!(bundle)),
    );
    if let Some(expected) = control.expected_plan.filter(|&expected| expected != digest) {
        let cause = format!("the plan is now {digest}, not {expected}");
        return Err(Problem::new(Check::Plan, cause, "review it again with --dry-run").into());
    }
    let mut report = Report {
        cluster,
        bundle,
        hosts: hosts.iter().map(|(name, _)| name.clone()).collect(),
        digest,
        steps,
        failures: Vec::new(),
        deliveries: Vec::new(),
        from,
        to,
        concerns: plan.concerns.clone(),
        left: Vec::new(),
        failed_steps: Vec::new(),
    };
    if control.dry_run || plan.steps.is_empty() {
        return Ok(report);
    }
    let is_needed = plan
        .steps
        .iter()
        .any(|step| step.disruptive && !step.optional)
        || !plan.concerns.is_empty();
    let consents = session
        .guard(consent(&report, is_needed, operator, control))
        .await?;
    let is_declined = |step: &&StepSummary| !consents && plan.steps[step.id].optional;
    let declined = Vec::from_iter(report.steps.iter().filter(is_declined));
    report
        .left
        .extend(declined.iter().filter(|step| step.disruptive).map(|step| {
            let place = step
                .host
                .as_ref()
                .map(|host| format!("{host}: "))
                .unwrap_or_default();
            format!(
                "{place}{}: that can restart what runs, so it needs consent or --yes",
                step.title
            )
        }));

    let record = RunRecord {
        command: command.to_owned(),
        who: clock::whoami(),
        started: text::timestamp(SystemTime::now()),
        ended: None,
        bundle,
        plan: digest,
        result: RunResult::Unfinished,
    };
    let on_hosts = report
        .steps
        .iter()
        .map(|step| (step.host.as_deref(), step.id));
    let on_hosts = HashMap::<_, _>::from_iter(plan::summary::grouped(on_hosts));
    let steps_of = |name: &str| on_hosts.get(&Some(name)).cloned().unwrap_or_default();
    let keepers = hosts
        .iter()
        .filter_map(|(name, index)| Some((name, (*index)?, steps_of(name))));
    let keepers: Vec<_> = keepers.filter(|(.., steps)| !steps.is_empty()).collect();
    let note = async |(name, index, _): &(&String, HostId, _), run: RunRecord| {
        let agent = session.fleet.agent(*index);
        // A host that is lost has failed a step, and its record rightly says "unfinished".
        if let (Err(error), Ok(())) = (
            agent.send(NoteRun { run }, &[], CLEANUP_TIME).await,
            agent.check_connected(),
        ) {
            operator.show(Event::Warning(&format!(
                "{name}: its record of runs was not written: {error:#}"
            )));
        }
    };

    let mut states = vec![State::Waiting; plan.steps.len()];
    let run = async {
        join_all(keepers.iter().map(|keeper| note(keeper, record.clone()))).await;
        operator.show(Event::Running(&report.steps));
        let declined = Vec::from_iter(declined.iter().map(|step| step.id));
        schedule::run(
            plan,
            &declined,
            executor,
            operator,
            &mut states,
            &mut report.failures,
        )
        .await;
    };
    if session.race(run).await.is_none() {
        operator.show(Event::Note("Interrupted: stopping"));
        report.failures.push(interruption());
        let clean_up = tokio::time::timeout(CLEANUP_TIME, executor.clean_up());
        if !matches!(session.race(clean_up).await, Some(Ok(Ok(())))) {
            report.failures.extend(executor.left_behind());
        }
    }
    let ended = Some(text::timestamp(SystemTime::now()));
    let close = keepers.iter().map(|keeper @ (.., steps)| {
        let result = match steps
            .iter()
            .all(|&id| matches!(states[id], State::Done | State::Declined))
        {
            true => RunResult::Succeeded,
            false => RunResult::Failed,
        };
        note(
            keeper,
            RunRecord {
                ended: ended.clone(),
                result,
                ..record.clone()
            },
        )
    });
    session.race(join_all(close)).await;
    report.failures = Problem::merged(report.failures);
    report.failed_steps =
        Vec::from_iter((0..states.len()).filter(|&id| states[id] == State::Failed));
    Ok(report)
}

/// What one host got.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Delivered {
    pub host: String,
    pub ssh_bytes: u64,
    pub relay_bytes: u64,
    /// Without the wait for a turn on the operator's link.
    pub seconds: f64,
    /// The hosts that passed it something.
    pub sources: Vec<String>,
    /// Why it turned from the relay to SSH.
    pub fallback: Option<String>,
}
