//! The engine's commands, and how one ended.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use kbundle_engine::{
    Access, Backup, Error, Goal, Options, Origin, Problem, RebootOptions, Removal, RunOptions,
    StepSummary,
};

use crate::Release;

pub const CLUSTER: &str = "sim";

/// A backup's directory, and the release that ran then.
pub type Saved = (Arc<tempfile::TempDir>, Release);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Apply(Release),
    Stage(Release),
    Adopt(Release),
    Status,
    Certs,
    Renew,
    Reboot,
    /// `apply --repair`.
    Repair(Release),
    Rotate,
    Readdress,
    /// `kubeconfig --user`, with this role.
    Grant(&'static str),
    Revoke,
    Kubeconfig,
    Support,
    Backup,
    /// From the last backup.
    Restore,
    RestoreFrom(&'static str),
    /// It also leaves the inventory once this has succeeded.
    Remove(&'static str),
    Reset,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub steps: Vec<StepSummary>,
    /// Failures, or blockers.
    pub problems: Vec<Problem>,
    /// What it says that it has left for a later run.
    pub left: Vec<String>,
    pub was_refused: bool,
    pub was_killed: bool,
    /// The names of the steps that started.
    pub started: Vec<&'static str>,
    /// On the simulator's clock.
    pub took: std::time::Duration,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.problems.is_empty() && !self.was_killed
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.succeeded(), "{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self {
            Self {
                was_killed: true, ..
            } => "killed",
            Self {
                was_refused: true, ..
            } => "refused",
            _ if self.succeeded() => "succeeded",
            _ => "failed",
        };
        write!(f, "{verdict}")?;
        self.problems
            .iter()
            .try_for_each(|problem| write!(f, "\n{problem}"))
    }
}

impl Command {
    pub(crate) async fn call(
        self,
        backup: &mut Option<Saved>,
        bundle: impl Fn(Release) -> &'static kbundle_bundles::Bundle,
        access: &Access<'_>,
        control: RunOptions,
    ) -> Result<Outcome, Error> {
        let apply = async |release: Release, goal| {
            let options = Options {
                goal,
                repair: matches!(self, Command::Repair(_)),
                control,
            };
            Ok::<_, Error>(
                kbundle_engine::apply(Origin::Media(bundle(release), None), access, options)
                    .await?
                    .0,
            )
        };
        let user = || "ada".parse::<kbundle_engine::UserName>().unwrap();
        let file = |directory: &tempfile::TempDir| -> PathBuf { directory.path().join("backup") };
        let report = match self {
            Command::Apply(release) | Command::Repair(release) => {
                apply(release, Goal::Apply).await?
            }
            Command::Rotate => kbundle_engine::rotate_secrets_key(access, control).await?,
            Command::Readdress => kbundle_engine::readdress(access, control).await?,
            Command::Grant(role) => {
                kbundle_engine::grant(
                    access,
                    &user(),
                    Some(role),
                    Duration::from_secs(3600),
                    control,
                    |_| true,
                )
                .await?
                .0
            }
            Command::Revoke => kbundle_engine::revoke(access, &user(), control).await?,
            Command::RestoreFrom(name) => {
                let backup = kbundle_engine::from_host(access, name, None, control.dry_run).await?;
                kbundle_engine::restore(&backup, None, access, Some(CLUSTER), control).await?
            }
            Command::Stage(release) => apply(release, Goal::Stage).await?,
            Command::Adopt(release) => apply(release, Goal::Adopt).await?,
            Command::Renew => kbundle_engine::renew_certificates(access, control).await?,
            Command::Reboot => {
                let options = RebootOptions {
                    script: None,
                    if_needed: false,
                    timeout: Duration::from_secs(60),
                };
                kbundle_engine::reboot(access, &options, control).await?
            }
            Command::Certs => {
                return Ok(Outcome {
                    problems: kbundle_engine::certificates(access).await?.problems,
                    ..Outcome::default()
                });
            }
            Command::Kubeconfig => {
                return kbundle_engine::kubeconfig(access, None)
                    .await
                    .map(|_| Outcome::default());
            }
            Command::Support => {
                return Ok(Outcome {
                    problems: kbundle_engine::support(access, String::new(), |_| String::new())
                        .await?
                        .missed,
                    ..Outcome::default()
                });
            }
            Command::Status => {
                return Ok(Outcome {
                    problems: kbundle_engine::status(access).await?.problems,
                    ..Outcome::default()
                });
            }
            Command::Backup => {
                let directory = tempfile::tempdir().unwrap();
                let summary = kbundle_engine::backup(access, &file(&directory)).await?;
                let release = Release::ALL
                    .into_iter()
                    .find(|&it| bundle(it).id() == summary.bundle);
                *backup = release.map(|release| (directory.into(), release));
                return Ok(Outcome::default());
            }
            Command::Restore => {
                let (directory, release) = backup
                    .as_ref()
                    .ok_or_else(|| Error::Misuse("there is no backup".to_owned()))?;
                kbundle_engine::restore(
                    &Backup::open(&file(directory), &[])?,
                    Some(bundle(*release)),
                    access,
                    Some(CLUSTER),
                    control,
                )
                .await?
            }
            Command::Remove(name) => {
                let removal = Removal {
                    names: vec![name.to_owned()],
                    drain: true,
                    abandon_volumes: false,
                    control,
                };
                kbundle_engine::remove(access, &removal).await?
            }
            Command::Reset => kbundle_engine::reset(access, Some(CLUSTER), control).await?,
        };
        Ok(Outcome {
            steps: report.steps,
            problems: report.failures,
            left: report.left,
            ..Outcome::default()
        })
    }
}
