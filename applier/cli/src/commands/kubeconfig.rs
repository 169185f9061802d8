use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use kbundle_bundles::printable;
use kbundle_engine::{Kubeconfig, ROLES, UserName};
use serde_json::json;

use crate::{
    args::hosts::HostsArgs,
    failure::Result,
    output::{
        destination::{is_stdout, send},
        overwriting::check_replaceable,
        progress::Progress,
        report::PlanArgs,
        ui::{Ui, json_line},
    },
};

const WORKING_DAY: Duration = Duration::from_secs(8 * 60 * 60);

/// Print a kubeconfig for the cluster: an administrator's, or a person's with a role
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kbundle kubeconfig --hosts hosts.toml -o dc1.kubeconfig
  kbundle kubeconfig --user ada --role edit --ttl 30d -o ada.kubeconfig
  kbundle kubeconfig --user ada --revoke")]
pub struct Args {
    #[command(flatten)]
    hosts: HostsArgs,
    /// Write it to this file, readable only by you, or with - to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How long it lasts [default: 8h with --user, or else a year]
    #[arg(long, value_name = "DURATION", value_parser = life)]
    ttl: Option<Duration>,
    /// For this person, and not for the administrator
    #[arg(long, value_name = "NAME")]
    user: Option<UserName>,
    /// What the person may do, in all namespaces. Without it, nothing
    #[arg(long, requires = "user", value_parser = ROLES)]
    role: Option<String>,
    /// Take the person's role away, from every kubeconfig that was made with it
    #[arg(long, requires = "user", conflicts_with_all = ["role", "ttl", "output"])]
    revoke: bool,
    #[command(flatten, next_help_heading = "With --user")]
    plan: PlanArgs,
}

fn life(text: &str) -> std::result::Result<Duration, &'static str> {
    let life = humantime::parse_duration(text)
        .ok()
        .filter(|it| it.as_secs() >= 600);
    life.ok_or("give ten minutes or more, such as 8h or 30d")
}

impl Args {
    pub fn run(self, ui: &Ui) -> Result {
        self.plan.needs("--user", self.user.is_some())?;
        let inventory = self.hosts.inventory(ui)?;
        let progress = Arc::new(Progress::new(ui));
        let (limit, control) = (["control-plane".to_owned()], self.plan.control(&progress));
        let Some(user) = &self.user else {
            let config = self
                .hosts
                .run(&inventory, &limit, &progress, async |access| {
                    kbundle_engine::kubeconfig(access, self.ttl).await
                })?;
            return self.deliver(&config, ui);
        };
        if self.revoke {
            let report = self
                .hosts
                .run(&inventory, &limit, &progress, async |access| {
                    kbundle_engine::revoke(access, user, control).await
                })?;
            return self.plan.report(
                "revoked",
                &report,
                &progress,
                format!("Revoked the role of {user}"),
            );
        }
        let (role, life) = (self.role.as_deref(), self.ttl.unwrap_or(WORKING_DAY));
        let (report, config) = self
            .hosts
            .run(&inventory, &limit, &progress, async |access| {
                let can_keep = |config: &Kubeconfig| self.destination(config.text.expose()).is_ok();
                kbundle_engine::grant(access, user, role, life, control, can_keep).await
            })?;
        match config {
            Some(config) => self.deliver(&config, ui),
            None => self.plan.report(
                "granted",
                &report,
                &progress,
                "No binding would change".to_owned(),
            ),
        }
    }

    /// `None` is standard output.
    fn destination(&self, text: &str) -> Result<Option<&Path>> {
        let path = self.output.as_deref().filter(|path| !is_stdout(path));
        let is_spare =
            |file| io::read_to_string(file).is_ok_and(|old| kbundle_engine::supersedes(text, &old));
        path.map(|path| check_replaceable(path, is_spare))
            .transpose()?;
        Ok(path)
    }

    fn deliver(&self, Kubeconfig { text, expires }: &Kubeconfig, ui: &Ui) -> Result {
        let text = text.expose();
        let Some(path) = self.destination(text)? else {
            crate::output::destination::keep_stdout_private()?;
            // It stays out of the log.
            return send(io::Cursor::new(match ui.json {
                true => json_line(
                    "kubeconfig",
                    &json!({ "kubeconfig": text, "expires": expires }),
                )?,
                false => printable(text.trim_end()) + "\n",
            }));
        };

        write_private(path, text).with_context(|| format!("writing {}", path.display()))?;
        ui.result(
            "kubeconfig",
            &json!({ "path": path, "expires": expires }),
            format!("Wrote {}, which lasts until {expires}", path.display()),
        )
    }
}

fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let path = std::path::absolute(path)?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
