//! Runs the engine's commands on a world, and checks what must always hold.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use kbundle_engine::{
    Access, Console, Error, Event, Operator, Problem, RunOptions, Selection, transport::Passwords,
};
use kbundle_manifests::inventory::Inventory;
use kbundle_protocol::Unfinished;

use crate::{
    Fault, Host, Release, World,
    commands::{self, CLUSTER, Command, Outcome},
    data::Data,
    fault::Injection,
    transport::Simulated,
};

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
    /// As `--limit`.
    pub limit: Vec<&'static str>,
    /// The bundles have an add-on.
    pub has_addon: bool,
    /// It sees the run, and is asked in place of `--yes`.
    pub console: Option<Arc<dyn Console>>,
    /// These take the place of the usual bundles.
    pub(crate) bundles: Option<[&'static kbundle_bundles::Bundle; 3]>,
    backup: Option<commands::Saved>,
    pub(crate) data: Data,
    /// The commands so far, for a failure's message.
    pub log: Vec<String>,
}

/// Tells the injection which steps have started.
struct Watcher {
    world: Arc<Mutex<World>>,
    names: Mutex<Vec<&'static str>>,
    console: Option<Arc<dyn Console>>,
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
        if let Some(console) = &self.console {
            console.show(event);
        }
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        self.console.as_ref()?.confirm(question)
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
            .map(|(place, name)| Host::blank(name, crate::fleet::address(place)))
            .collect();
        Self {
            world,
            listed: names.to_vec(),
            settings: String::new(),
            swapped: None,
            limit: Vec::new(),
            has_addon: false,
            console: None,
            bundles: None,
            backup: None,
            data: Data::default(),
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
        self.data.write(&mut self.world);
        let served = self.world.serves();
        let is_gentle = matches!(
            command,
            Command::Remove(_)
                | Command::Renew
                | Command::Reboot
                | Command::Adopt(_)
                | Command::Stage(_)
                | Command::Backup
                | Command::Rotate
                | Command::Readdress
                | Command::Grant(_)
                | Command::Revoke
        );
        let was_sound = is_gentle && self.world.defects(&self.listed, None).is_empty();
        self.data.expect(&self.world, command);
        let outcome = self.execute(command, fault, false);
        self.log.push(format!(
            "{command:?} {fault:?} after {:?}: {outcome}",
            outcome.started.last()
        ));
        let mut wrongs = std::mem::take(&mut self.world.violations);
        if outcome.succeeded() {
            wrongs.extend(
                self.after_success(command, &outcome, was_sound)
                    .into_iter()
                    .map(|defect| format!("it reported success, and {defect}")),
            );
        }
        wrongs.extend(self.data.check(
            &mut self.world,
            command,
            &outcome,
            served,
            self.limit.is_empty(),
        ));
        assert!(
            wrongs.is_empty(),
            "{}\n\n{}",
            wrongs.join("\n"),
            self.log.join("\n")
        );
        outcome
    }

    /// Whether a remedy may cost the cluster its data: it is down, or the operator has begun to replace or end it.
    pub fn may_lose_data(&mut self) -> bool {
        !self.world.serves() || self.data.is_given_up()
    }

    /// A dry run.
    pub fn plan(&self, command: Command) -> Outcome {
        self.clone().execute(command, None, true)
    }

    /// What is wrong after a command that has succeeded. With `must_be_sound`, the cluster was so before.
    fn after_success(
        &mut self,
        command: Command,
        outcome: &Outcome,
        must_be_sound: bool,
    ) -> Vec<String> {
        let mut wrongs = self.broken_promises(command);
        if must_be_sound {
            wrongs.extend(self.world.defects(&self.listed, None));
        }
        if matches!(
            command,
            Command::Apply(_) | Command::Stage(_) | Command::Adopt(_)
        ) && outcome.left.is_empty()
        {
            let left = self.plan(command).steps;
            wrongs.extend(
                left.first()
                    .map(|step| format!("the next plan has {} on {:?}", step.name, step.host)),
            );
        }
        wrongs
    }

    fn broken_promises(&mut self, command: Command) -> Vec<String> {
        match command {
            // The other hosts may be in any state.
            Command::Apply(_) if !self.limit.is_empty() => {
                let all = self.world.defects(&self.listed, None).into_iter();
                all.filter(|it| {
                    self.limit.iter().any(|name| it.starts_with(name))
                        && !it.contains("another node's pods")
                        && !it.contains("behind its VIP")
                })
                .collect()
            }
            _ if !self.limit.is_empty() => Vec::new(),
            Command::Adopt(release) => {
                let is_adopted = |name: &&&str| {
                    self.world.hosts.iter().any(|it| {
                        it.name == **name
                            && it.receipt.generation.is_some()
                            && !it.receipt.unfinished.contains(&Unfinished::Adoption)
                    })
                };
                let is_in = |name: &&&str| {
                    self.world
                        .hosts
                        .iter()
                        .any(|it| it.name == **name && it.packaged == Some(release))
                };
                self.listed
                    .iter()
                    .filter(is_in)
                    .filter(|it| !is_adopted(it))
                    .map(|name| format!("{name} is not adopted"))
                    .collect()
            }
            Command::Renew | Command::Certs => {
                let has_expired = |host: &&Host| {
                    self.listed.contains(&&*host.name) && host.expired != Default::default()
                };
                self.world
                    .hosts
                    .iter()
                    .filter(has_expired)
                    .map(|host| format!("{} has an expired certificate", host.name))
                    .collect()
            }
            Command::Apply(release) | Command::Repair(release) => {
                self.world.has_data = true;
                let mut defects = self.world.defects(&self.listed, Some(release));
                if self.has_addon {
                    defects.extend(self.world.addon_defects(release));
                }
                defects
            }
            Command::Rotate => {
                let keys = self.world.keys_in_use();
                Vec::from_iter(
                    (keys.len() > 1 || keys.contains(""))
                        .then(|| format!("the Secrets have the keys {keys:?}")),
                )
            }
            Command::Readdress => {
                let is_stale = |host: &&Host| {
                    self.listed.contains(&&*host.name)
                        && host
                            .receipt
                            .membership
                            .as_ref()
                            .is_some_and(|it| it.stage == kbundle_protocol::Stage::Done)
                        && host.has_stale_ip()
                };
                self.world
                    .hosts
                    .iter()
                    .filter(is_stale)
                    .map(|host| format!("{} has not moved", host.name))
                    .collect()
            }
            Command::Status | Command::Restore | Command::RestoreFrom(_) => {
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
            Command::Stage(_)
            | Command::Backup
            | Command::Kubeconfig
            | Command::Reboot
            | Command::Grant(_)
            | Command::Revoke
            | Command::Support => Vec::new(),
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
    pub(crate) fn execute(
        &mut self,
        command: Command,
        fault: Option<Fault>,
        dry_run: bool,
    ) -> Outcome {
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
        world.may_stop = matches!(
            command,
            Command::Restore | Command::RestoreFrom(_) | Command::Reset
        ) || (command == Command::Readdress && !world.serves());
        let killed = world.injection.killed.clone();
        let world = Arc::new(Mutex::new(world));
        let operator = Operator(Arc::new(Watcher {
            world: world.clone(),
            names: Mutex::default(),
            console: self.console.clone(),
        }));
        let (transport, passwords) = (Simulated(world.clone()), Passwords::new(operator.clone()));
        let access = Access {
            inventory: &inventory,
            selection: Selection::new(
                self.limit.iter().map(|&it| it.to_owned()).collect(),
                Vec::new(),
            ),
            transport: &transport,
            passwords: &passwords,
            operator,
        };
        let control = RunOptions {
            dry_run,
            yes: self.console.is_none(),
            ..RunOptions::default()
        };

        let (bundles, has_addon) = (self.bundles, self.has_addon);
        let bundle = |release: Release| match bundles {
            Some(all) => all[release as usize],
            None if has_addon => release.with_addon(),
            None => release.bundle(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .start_paused(true)
            .build()
            .unwrap();
        let now = || runtime.block_on(async { tokio::time::Instant::now() });
        let began = now();
        let result = runtime.block_on(async {
            tokio::select! {
                biased;
                () = killed.notified() => Ok(Outcome { was_killed: true, ..Outcome::default() }),
                result = Box::pin(command.call(&mut self.backup, bundle, &access, control)) => result,
            }
        });
        let took = now() - began;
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
        outcome.took = took;
        outcome.started = self.world.injection.steps.clone();
        self.world.has_data &=
            command != Command::Reset || self.world.hosts.iter().any(|it| it.etcd.is_some());
        outcome
    }
}
