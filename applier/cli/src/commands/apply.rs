use std::{collections::BTreeSet, sync::Arc, time::Instant};

use anyhow::anyhow;
use kbundle_bundles::Bundle;
use kbundle_engine::{Goal, Options, Outline, Report, count};
use rayon::prelude::*;
use serde_json::json;

use crate::{
    bundle_args::BundleArgs,
    failure::{Failure, Result},
    hosts_args::{self, HostsArgs},
    progress::{self, Progress, Timing},
    ui::Ui,
};

/// Create a cluster from a bundle, grow it, or mend it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle apply edge.kb --hosts hosts.toml --dry-run
  kbundle apply edge.kb --hosts hosts.toml --exclude w7")]
pub struct Args {
    #[command(flatten)]
    rollout: Rollout,
    /// Take steps that interrupt a working node without asking
    #[arg(long, short)]
    yes: bool,
    /// Show when each step began and how long it took
    #[arg(long)]
    timings: bool,
}

/// What `apply` and `stage` share.
#[derive(clap::Args)]
pub struct Rollout {
    #[command(flatten)]
    bundle: BundleArgs,
    #[command(flatten)]
    hosts: HostsArgs,
    /// Change only these hosts: names, addresses, groups or roles
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    limit: Vec<String>,
    /// Print the plan and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go on although this check fails
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip_check: Vec<String>,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        self.rollout.run(Goal::Apply, self.yes, self.timings, ui)
    }
}

impl Rollout {
    pub fn run(self, goal: Goal, yes: bool, show_timings: bool, ui: &Ui) -> Result {
        let began = Instant::now();
        let mut inventory = self.hosts.inventory(ui)?;
        kbundle_engine::waive(&mut inventory, &self.skip_check)
            .map_err(|stop| hosts_args::failure(stop, ui))?;
        let (bundle, signer) = self.bundle.open_with(inventory.signers.as_deref(), ui)?;
        // A signature has covered every byte already.
        if signer.is_none() {
            check_packs(&bundle, ui)?;
        }

        let options = Options {
            goal,
            dry_run: self.dry_run,
            yes,
            verbosity: ui.verbose,
        };
        let progress = Arc::new(Progress::new(ui));
        let report = self
            .hosts
            .run(&inventory, &self.limit, &progress, async |access| {
                kbundle_engine::apply(&bundle, access, options).await
            })?;

        let mut text = if show_timings {
            timings(&report.steps, &progress.timings())
        } else {
            String::new()
        };
        let (lock, hosts) = (bundle.lock(), count(report.hosts.len(), "host"));
        let what = format!("{} {}", lock.name, lock.version);
        text += &match goal {
            _ if report.steps.is_empty() && !report.failures.is_empty() => {
                format!("Nothing to do on the {hosts} that answered")
            }
            _ if report.steps.is_empty() => format!("Nothing to do: {what} is on {hosts}"),
            _ if self.dry_run => plan(&report, ui.verbose > 0),
            _ if !report.failures.is_empty() => outcome(&report, &progress.timings()),
            Goal::Stage => format!(
                "Staged {what} on {hosts} in {:.0} s",
                began.elapsed().as_secs_f64()
            ),
            Goal::Apply => format!(
                "Applied {what} (Kubernetes {}) to {hosts} of {} in {:.0} s",
                lock.kubernetes,
                report.cluster,
                began.elapsed().as_secs_f64()
            ),
        };
        report
            .failures
            .iter()
            .try_for_each(|failure| ui.problem("failure", failure))?;
        let result = json!({"bundle": bundle.id(), "cluster": report.cluster, "hosts": report.hosts, "steps": report.steps, "failures": report.failures});
        let kind = if self.dry_run {
            "plan"
        } else if goal == Goal::Stage {
            "staged"
        } else {
            "applied"
        };
        ui.result(kind, &result, text)?;
        match report.failures.len() {
            0 => Ok(()),
            failures => Err(anyhow!("{}, as shown above", count(failures, "failure")).into()),
        }
    }
}

/// Hosts check what they get, but damaged media should stop a run before its first change.
fn check_packs(bundle: &Bundle, ui: &Ui) -> Result {
    let bar = ui.bar("Checking the bundle", Some(bundle.size()));
    let check = |pack| {
        bundle
            .check_pack(pack)
            .map(|()| bar.inc(pack.compressed.size))
    };
    bundle
        .packs()
        .par_iter()
        .try_for_each(check)
        .map_err(Failure::refused)
}

/// The steps of each host in order. Hosts work at the same time, except where a step waits for another's.
fn plan(report: &Report, all_details: bool) -> String {
    let steps = &report.steps;
    let mut hosts: Vec<_> = steps.iter().map(|step| &step.host).collect();
    let mut seen = BTreeSet::new();
    hosts.retain(|&host| seen.insert(host));
    let mut text = format!(
        "Plan for {}: {}\n",
        report.cluster,
        count(steps.len(), "step")
    );
    for host in hosts {
        text += &format!("\n{}\n", host.as_deref().unwrap_or(progress::CLUSTER));
        for step in steps.iter().filter(|step| step.host == *host) {
            let others = step
                .needs
                .iter()
                .chain(&step.after)
                .filter(|&&other| host.is_none() || steps[other].host != *host);
            let others: Vec<_> = others
                .map(|other| other + 1)
                .collect::<BTreeSet<_>>()
                .iter()
                .map(usize::to_string)
                .collect();
            let waits = match others.len() {
                0 => String::new(),
                1..=6 => format!(" (after {})", others.join(", ")),
                many => format!(" (after {many} others)"),
            };
            let mark = if step.disruptive { " [disruptive]" } else { "" };
            text += &format!("{:>5}. {}{waits}{mark}\n", step.id + 1, step.title);
            // Which files a fresh host gets is routine. What is changed or set on it is not.
            let is_news = |detail: &&String| {
                all_details || (!detail.starts_with("create ") && step.name != "import")
            };
            text.extend(
                step.details
                    .iter()
                    .filter(is_news)
                    .map(|detail| format!("         {detail}\n")),
            );
        }
    }
    text + "\nThis was a dry run: nothing was changed"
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
        .map(|(title, hosts)| format!("{title}: {}\n", hosts.join(", ")))
        .collect()
}

fn timings(steps: &[Outline], timings: &[Timing]) -> String {
    let mut rows: Vec<_> = steps
        .iter()
        .zip(timings)
        .filter_map(|(step, timing)| Some((timing.start, timing.length?, step)))
        .collect();
    rows.sort_by_key(|&(start, ..)| start);
    let width = steps
        .iter()
        .map(|step| progress::host(step).len())
        .max()
        .unwrap_or(0);
    let heading = if rows.is_empty() {
        String::new()
    } else {
        format!("  START  SECONDS  {:width$}  STEP\n", "HOST")
    };
    rows.into_iter()
        .fold(heading, |text, (start, length, step)| {
            text + &format!(
                "{:7.1}  {:7.1}  {:width$}  {}\n",
                start.as_secs_f64(),
                length.as_secs_f64(),
                progress::host(step),
                step.title
            )
        })
}
