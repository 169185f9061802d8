//! The arguments that give the operator a say over a plan, and how a plan or its run is reported.

use std::io::{self, IsTerminal};

use anyhow::anyhow;
use kbundle_bundles::Digest;
use kbundle_engine::{Report, RunOptions, StepSummary, count, host_list};
use kbundle_manifests::Check;

use super::{
    deliveries, plan,
    progress::{Progress, Timing},
    wrap::fitted,
};
use crate::failure::{Failure, Result};

#[derive(clap::Args, Default)]
pub struct PlanArgs {
    /// Print the plan and its digest, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Take steps that interrupt a working node without asking
    #[arg(long, short)]
    pub yes: bool,
    /// Change nothing unless the plan has this digest, which --dry-run prints
    #[arg(long, value_name = "DIGEST")]
    pub expect_plan: Option<Digest>,
    /// Show when each step began and how long it took
    #[arg(long)]
    pub timings: bool,
    /// Show what each host got
    #[arg(skip)]
    pub deliveries: bool,
}

/// For commands that destroy data, where `--yes` is too easily left in a script.
#[derive(clap::Args)]
pub struct ConfirmedPlanArgs {
    /// The cluster's name, to show that this is the one you mean
    #[arg(long, value_name = "CLUSTER", required_unless_present = "dry_run")]
    pub confirm: Option<String>,
    #[command(flatten)]
    pub plan: PlanArgs,
}

impl ConfirmedPlanArgs {
    /// A terminal is still shown the plan and asked. Elsewhere, the name is the answer.
    pub fn control(&self, progress: &Progress) -> RunOptions {
        let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
        RunOptions {
            yes: self.plan.yes || !has_terminal,
            ..self.plan.control(progress)
        }
    }
}

impl PlanArgs {
    /// For a command that has a plan only with this flag.
    pub fn needs(&self, flag: &str, is_given: bool) -> Result {
        match !is_given && (self.dry_run || self.yes || self.timings || self.expect_plan.is_some())
        {
            true => Err(Failure::misuse(anyhow!(
                "--dry-run, --yes, --expect-plan and --timings need {flag}"
            ))),
            false => Ok(()),
        }
    }

    pub fn control(&self, progress: &Progress) -> RunOptions {
        RunOptions {
            dry_run: self.dry_run,
            yes: self.yes,
            expected_plan: self.expect_plan,
            verbosity: progress.ui().verbose,
        }
    }

    /// Prints the plan, the failures or `success`. `kind` names the result of a real run under `--json`.
    pub fn report(
        &self,
        kind: &str,
        report: &Report,
        progress: &Progress,
        success: String,
    ) -> Result {
        let ui = progress.ui();
        let mut text = if self.timings {
            format!(
                "Checking, connecting and planning took {:.1} s\n{}",
                progress.lead().as_secs_f64(),
                timings(&report.steps, &progress.timings())
            )
        } else {
            String::new()
        };
        if self.deliveries {
            text += &deliveries::table(&report.deliveries);
        }
        let mut prose = match (report.steps.is_empty(), report.failures.is_empty()) {
            (true, false) if report.failures.iter().any(|it| !it.is(Check::Connect)) => {
                "The hosts have all that they should, but the cluster is not well".to_owned()
            }
            (true, false) => format!(
                "Nothing to do on the {} that answered",
                count(report.hosts.len(), "host")
            ),
            (false, _) if self.dry_run => plan::of(report, ui.verbose > 0),
            (false, false) => outcome(report, &progress.timings()),
            (_, true) => success,
        };
        prose.extend(
            report
                .left
                .iter()
                .map(|left| format!("\nLeft for a later run: {left}")),
        );
        text += &fitted(&console::Term::stdout(), &prose);
        report
            .failures
            .iter()
            .try_for_each(|failure| ui.problem("failure", failure))?;
        ui.result(if self.dry_run { "plan" } else { kind }, report, text)?;
        match report.failures.len() {
            0 => Ok(()),
            failures => Err(anyhow!("{}, as shown above", count(failures, "failure")).into()),
        }
    }
}

fn outcome(report: &Report, timings: &[Timing]) -> String {
    let has_failed = |host: &String| {
        report
            .failures
            .iter()
            .any(|failure| failure.hosts.contains(host))
    };
    let was_cut_short = |host: &String| {
        report
            .steps
            .iter()
            .zip(timings)
            .any(|(step, timing)| step.host.as_ref() == Some(host) && timing.length.is_none())
    };
    let (unfinished, finished): (Vec<_>, Vec<_>) = report
        .hosts
        .iter()
        .cloned()
        .partition(|host| has_failed(host) || was_cut_short(host));
    let lists = [("Finished", finished), ("Not finished", unfinished)]
        .into_iter()
        .filter(|(_, hosts)| !hosts.is_empty());
    lists
        .map(|(title, hosts)| format!("{title}: {}\n", host_list(&hosts)))
        .collect()
}

fn timings(steps: &[StepSummary], timings: &[Timing]) -> String {
    let mut rows: Vec<_> = steps
        .iter()
        .zip(timings)
        .filter_map(|(step, timing)| Some((timing.start, timing.length?, step)))
        .collect();
    rows.sort_by_key(|&(start, ..)| start);
    if rows.is_empty() {
        return String::new();
    }
    let seconds = |time: std::time::Duration| format!("{:7.1}", time.as_secs_f64());
    let rows = rows.into_iter().map(|(start, length, step)| {
        [
            seconds(start),
            seconds(length),
            step.place().to_owned(),
            step.title.clone(),
        ]
    });
    super::table::draw(["  START", "SECONDS", "HOST", "STEP"], rows)
}
