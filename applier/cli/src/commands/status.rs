use std::{sync::Arc, time::SystemTime};

use anyhow::anyhow;
use kbundle_engine::{HostStatus, PastRun, Problem, RunResult, Status, count, host_list};

use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{metrics, progress::Progress, table, ui::Ui, wrap::fitted},
};

/// Show how each host and the cluster are, and what is wrong. It starts a pod on each node for a moment
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle status --hosts hosts.toml
  kbundle status -v    # with every run that the hosts have on record

Exit status: 0 all is well, 1 something is wrong")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// Print metrics for Prometheus instead, and exit with 0 even if something is wrong
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        let inventory = self.hosts.inventory(ui)?;
        let progress = Arc::new(Progress::new(ui));
        let status = self
            .hosts
            .run(&inventory, &[], &progress, kbundle_engine::status)?;
        if self.prometheus {
            return ui.write(metrics::of(&status, SystemTime::now()).as_bytes());
        }
        ui.result("status", &status, text(&status, ui.verbose > 0))?;
        verdict(&status.problems)
    }
}

pub fn text(status: &Status, all_runs: bool) -> String {
    let heading = [
        "HOST", "ROLE", "SSH", "READY", "KUBELET", "BUNDLE", "API", "ETCD", "VIP", "EXPIRY",
    ];
    let mut text = table::draw(heading, status.hosts.iter().map(row)) + "\n";
    for bundle in &status.bundles {
        text += &format!(
            "Bundle {}: {} {}, Kubernetes {}\n",
            bundle.id.short(),
            bundle.name,
            bundle.version,
            bundle.kubernetes
        );
    }
    text.extend(status.etcd.iter().map(|member| format!("{member}\n")));
    let backups = status
        .hosts
        .iter()
        .filter_map(|host| Some((host, host.newest_backup.as_ref()?)));
    text += &match backups.min_by_key(|(_, backup)| backup.age_seconds) {
        Some((host, backup)) => format!(
            "Newest backup: {} old, on {}\n",
            table::time_left(Some(backup.age_seconds as i64)),
            host.name
        ),
        None => "Newest backup: none on the control planes\n".to_owned(),
    };
    let latest = status.runs.last().map(|run| &run.record.started);
    for run in status
        .runs
        .iter()
        .filter(|run| all_runs || Some(&run.record.started) == latest)
    {
        text += &format!(
            "{}: {}\n",
            if all_runs { "Run" } else { "Last run" },
            describe(run)
        );
    }
    if !status.missing_images.is_empty() {
        text += "Asked for, and never found:\n";
    }
    for (image, hosts) in &status.missing_images {
        text += &format!(
            "  {image} ({})\n",
            host_list(&Vec::from_iter(hosts.iter().cloned()))
        );
    }
    text.extend(status.notes.iter().map(|note| format!("{note}\n")));
    text + &problems(&status.problems)
}

fn row(host: &HostStatus) -> [String; 10] {
    let word = |known: Option<bool>, yes: &str, no: &str| {
        known
            .map_or("-", |well| if well { yes } else { no })
            .to_owned()
    };
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let backends = host.vip_backends.as_ref();
    [
        host.name.clone(),
        host.role.trim_end_matches("-plane").to_owned(),
        word(host.reachable, "ok", "DOWN"),
        word(host.ready, "yes", "NO"),
        or_dash(
            host.kubelet_version
                .as_ref()
                .map(|version| version.trim_start_matches('v').to_owned()),
        ),
        or_dash(host.bundle.map(|id| id.short())),
        word(host.api_ready, "ok", "DOWN"),
        word(host.etcd_healthy, "ok", "DOWN"),
        or_dash(backends.map(|all| {
            format!(
                "{}/{}",
                all.values().filter(|&&used| used).count(),
                all.len()
            )
        })),
        or_dash(
            host.nearest_expiry
                .as_ref()
                .map(|nearest| table::time_left(nearest.seconds_left)),
        ),
    ]
}

fn describe(PastRun { record, hosts }: &PastRun) -> String {
    let bundle = record
        .bundle
        .map(|id| format!(" {}", id.short()))
        .unwrap_or_default();
    let result = match record.result {
        RunResult::Unfinished => "unfinished",
        RunResult::Succeeded => "succeeded",
        RunResult::Failed => "failed",
    };
    let hosts = if hosts.len() > 6 {
        count(hosts.len(), "host")
    } else {
        hosts.join(", ")
    };
    format!(
        "{}{bundle} at {}\n  by {}: {result} on {hosts}",
        record.command, record.started, record.who
    )
}

pub fn problems(problems: &[Problem]) -> String {
    match problems {
        [] => "\nNothing is wrong".to_owned(),
        _ => problems
            .iter()
            .map(Problem::prose_and_commands)
            .map(|(prose, commands)| {
                format!("\n{}{commands}\n", fitted(&console::Term::stdout(), &prose))
            })
            .collect(),
    }
}

pub fn verdict(problems: &[Problem]) -> Result {
    match problems.len() {
        0 => Ok(()),
        problems => Err(anyhow!("{} found", count(problems, "problem")).into()),
    }
}
