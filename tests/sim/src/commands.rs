//! Runs the engine's commands on a world, and checks what must always hold.

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use kbundle_engine::{
    Access, Backup, Console, Error, Event, Goal, Operator, Options, Origin, Problem, Removal,
    RunOptions, Selection, StepSummary, transport::Passwords,
};
use kbundle_manifests::inventory::Inventory;

use crate::{Fault, Host, Release, World, fault::Injection, transport::Simulated};

const CLUSTER: &str = "sim";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Apply(Release),
    Stage(Release),
    Status,
    Backup,
    /// From the last backup.
    Restore,
    /// It also leaves the inventory once this has succeeded.
    Remove(&'static str),
    Reset,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub steps: Vec<StepSummary>,
    /// Failures, or blockers.
    pub problems: Vec<Problem>,
    pub was_refused: bool,
    pub was_killed: bool,
    /// The names of the steps that started.
    pub started: Vec<&'static str>,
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

/// Hosts, and the operator's files. A clone goes its own way.
#[derive(Clone)]
pub struct Simulation {
    pub world: World,
    /// The hosts in the inventory. Those whose names start with `cp` are control planes.
    pub listed: Vec<&'static str>,
    /// Further lines for the top of the inventory.
    pub settings: String,
    /// The inventory gives each of these two the other's address.
    pub swapped: Option<[&'static str; 2]>,
    backup: Option<(Arc<tempfile::TempDir>, Release)>,
    /// The commands so far, for a failure's message.
    pub log: Vec<String>,
}

/// Tells the injection which steps have started.
struct Watcher {
    world: Arc<Mutex<World>>,
    names: Mutex<Vec<&'static str>>,
}

impl Console for Watcher {
    fn show(&self, event: Event<'_>) {
        match event {
            Event::Running(steps) => {
                *self.names.lock().unwrap() = steps.iter().map(|step| step.name).collect()
            }
            Event::Started(step) => self
                .world
                .lock()
                .unwrap()
                .injection
                .steps
                .push(self.names.lock().unwrap()[step]),
            _ => {}
        }
    }

    fn confirm(&self, _: &str) -> Option<bool> {
        None
    }

    fn ask_secret(&self, _: &str) -> Option<String> {
        None
    }
}

impl Simulation {
    /// Blank hosts, all in the inventory.
    pub fn of(names: &[&'static str]) -> Self {
        let mut world = World::default();
        world.hosts = (11..)
            .zip(names)
            .map(|(last, name)| Host::blank(name, [10, 0, 0, last].into()))
            .collect();
        Self {
            world,
            listed: names.to_vec(),
            settings: String::new(),
            swapped: None,
            backup: None,
            log: Vec::new(),
        }
    }

    /// A working cluster of the first release.
    pub fn installed(names: &[&'static str]) -> Self {
        let mut simulation = Self::of(names);
        simulation.run(Command::Apply(Release::First)).success();
        simulation
    }

    /// The release that the cluster ran at the last backup.
    pub fn backed_up(&self) -> Option<Release> {
        self.backup.as_ref().map(|(_, release)| *release)
    }

    #[track_caller]
    pub fn run(&mut self, command: Command) -> Outcome {
        self.run_with(command, None)
    }

    /// Panics if the command does what none may do, or reports a success that the model does not bear out.
    #[track_caller]
    pub fn run_with(&mut self, command: Command, fault: Option<Fault>) -> Outcome {
        let outcome = self.execute(command, fault, false);
        self.log.push(format!(
            "{command:?} {fault:?} after {:?}: {outcome}",
            outcome.started.last()
        ));
        let mut wrongs = std::mem::take(&mut self.world.violations);
        if outcome.succeeded() {
            wrongs.extend(
                self.after_success(command)
                    .into_iter()
                    .map(|defect| format!("it reported success, and {defect}")),
            );
        }
        assert!(
            wrongs.is_empty(),
            "{}\n\n{}",
            wrongs.join("\n"),
            self.log.join("\n")
        );
        outcome
    }

    /// A dry run.
    pub fn plan(&self, command: Command) -> Outcome {
        self.clone().execute(command, None, true)
    }

    fn after_success(&mut self, command: Command) -> Vec<String> {
        match command {
            Command::Apply(release) => {
                self.world.has_data = true;
                let left = self.plan(command).steps;
                let mut defects = self.world.defects(&self.listed, Some(release));
                defects.extend(
                    left.first()
                        .map(|step| format!("the next plan has {} on {:?}", step.name, step.host)),
                );
                defects
            }
            Command::Status | Command::Restore => {
                self.world.has_data = true;
                self.world.defects(&self.listed, None)
            }
            Command::Remove(name) => {
                self.listed.retain(|listed| *listed != name);
                let clusters = self
                    .world
                    .serving()
                    .into_iter()
                    .map(|it| &self.world.clusters[it]);
                let mut staying = clusters.filter(|it| {
                    it.store.get("nodes", "", name).is_some()
                        || it.members.iter().any(|it| it.name == name)
                });
                Vec::from_iter(
                    staying
                        .next()
                        .map(|_| format!("{name} is still in the cluster")),
                )
            }
            Command::Reset => {
                let used =
                    self.world.hosts.iter().filter(|host| {
                        self.listed.contains(&&*host.name) && !host.files.is_empty()
                    });
                used.map(|host| format!("{} is not blank", host.name))
                    .collect()
            }
            Command::Stage(_) | Command::Backup => Vec::new(),
        }
    }

    fn inventory(&self) -> Inventory {
        let mut text = format!("cluster.name = '{CLUSTER}'\n{}\n", self.settings);
        for &name in &self.listed {
            let at = match self.swapped {
                Some([one, other] | [other, one]) if one == name => other,
                _ => name,
            };
            let ip = self
                .world
                .hosts
                .iter()
                .find(|host| host.name == at)
                .unwrap()
                .ip;
            let role = if name.starts_with("cp") {
                "control-plane"
            } else {
                "worker"
            };
            text += &format!("[[host]]\nname = '{name}'\naddress = '{ip}'\nrole = '{role}'\n");
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Inventory::read(file.path()).unwrap()
    }

    /// With a main thread's stack, which the engine's futures need in a debug build.
    fn execute(&mut self, command: Command, fault: Option<Fault>, dry_run: bool) -> Outcome {
        thread::scope(|scope| {
            let running = thread::Builder::new()
                .stack_size(8 << 20)
                .spawn_scoped(scope, || self.execute_here(command, fault, dry_run));
            running
                .unwrap()
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn execute_here(&mut self, command: Command, fault: Option<Fault>, dry_run: bool) -> Outcome {
        let inventory = self.inventory();
        let mut world = std::mem::take(&mut self.world);
        world.injection = Injection {
            fault,
            ..Injection::default()
        };
        world.may_stop = matches!(command, Command::Restore | Command::Reset);
        let killed = world.injection.killed.clone();
        let world = Arc::new(Mutex::new(world));
        let operator = Operator(Arc::new(Watcher {
            world: world.clone(),
            names: Mutex::default(),
        }));
        let (transport, passwords) = (Simulated(world.clone()), Passwords::new(operator.clone()));
        let access = Access {
            inventory: &inventory,
            selection: Selection::default(),
            transport: &transport,
            passwords: &passwords,
            operator,
        };
        let control = RunOptions {
            dry_run,
            yes: true,
            ..RunOptions::default()
        };

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .start_paused(true)
            .build()
            .unwrap();
        let result = runtime.block_on(async {
            tokio::select! {
                biased;
                () = killed.notified() => Ok(Outcome { was_killed: true, ..Outcome::default() }),
                result = Box::pin(self.call(command, &access, control)) => result,
            }
        });
        drop(runtime);
        self.world = std::mem::take(&mut world.lock().unwrap());
        let mut outcome = result.unwrap_or_else(|stop| match stop {
            Error::Blocked(problems) => Outcome {
                problems,
                was_refused: true,
                ..Outcome::default()
            },
            other => Outcome {
                problems: vec![Problem::of_step("error", other, "")],
                ..Outcome::default()
            },
        });
        outcome.started = self.world.injection.steps.clone();
        self.world.has_data &= command != Command::Reset || outcome.started.is_empty();
        outcome
    }

    async fn call(
        &mut self,
        command: Command,
        access: &Access<'_>,
        control: RunOptions,
    ) -> Result<Outcome, Error> {
        let apply = async |release: Release, goal| {
            let options = Options {
                goal,
                repair: false,
                control,
            };
            Ok::<_, Error>(
                kbundle_engine::apply(Origin::Media(release.bundle(), None), access, options)
                    .await?
                    .0,
            )
        };
        let file = |directory: &tempfile::TempDir| -> PathBuf { directory.path().join("backup") };
        let report = match command {
            Command::Apply(release) => apply(release, Goal::Apply).await?,
            Command::Stage(release) => apply(release, Goal::Stage).await?,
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
                    .find(|it| it.bundle().id() == summary.bundle);
                self.backup = release.map(|release| (directory.into(), release));
                return Ok(Outcome::default());
            }
            Command::Restore => {
                let (directory, release) = self
                    .backup
                    .as_ref()
                    .ok_or_else(|| Error::Misuse("there is no backup".to_owned()))?;
                kbundle_engine::restore(
                    &Backup::open(&file(directory))?,
                    Some(release.bundle()),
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
            ..Outcome::default()
        })
    }
}
