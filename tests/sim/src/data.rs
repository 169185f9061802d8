//! What users have stored in the cluster, and which of it each command must keep.

use std::ops::Range;

use crate::{Command, Outcome, World};

/// Before each command, a user stores a datum with the next number.
#[derive(Clone, Default)]
pub struct Data {
    next: u32,
    /// Those that a cluster which serves must have.
    owed: Vec<u32>,
    /// Those that the last backup has, and the first that it lacks.
    saved: (Vec<u32>, u32),
    restore: Restore,
    /// A reset has begun, and no cluster has worked since.
    is_ending: bool,
    /// The command in hand restores from a host that may lack some.
    may_go_back: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Restore {
    #[default]
    None,
    /// Another may start from the backup again, or resume.
    Begun,
    /// The restored cluster has been in use, so another must resume.
    InUse,
}

impl Data {
    pub fn write(&mut self, world: &mut World) {
        if !world.has_data {
            self.owed.clear();
        }
        if world.serves()
            && world.has_data
            && world.serving().len() == 1
            && !world.serving().iter().any(|&it| world.clusters[it].is_full)
        {
            world.write_data(&self.next.to_string());
            self.owed.push(self.next);
            self.next += 1;
        }
    }

    /// Before a command.
    pub fn expect(&mut self, world: &World, command: Command) {
        let has_all = |name| {
            world.hosts.iter().any(|it| {
                it.name == name
                    && it
                        .etcd
                        .is_some_and(|it| it.cluster + 1 == world.clusters.len())
            })
        };
        self.may_go_back =
            matches!(command, Command::RestoreFrom(name) if !has_all(name) || self.is_given_up());
    }

    /// Whether the operator has begun to replace or to end the cluster.
    pub fn is_given_up(&self) -> bool {
        self.is_ending || self.restore != Restore::None
    }

    /// Notes how a command has ended, and returns what it has lost or failed to bring back. `is_whole` is without `--limit`.
    pub fn check(
        &mut self,
        world: &mut World,
        command: Command,
        outcome: &Outcome,
        served: bool,
        is_whole: bool,
    ) -> Vec<String> {
        let (has_begun, has_succeeded) = (!outcome.started.is_empty(), outcome.succeeded());
        let mut gone: Range<u32> = 0..0;
        match command {
            Command::Backup if has_succeeded => {
                (self.saved, self.restore) =
                    ((self.owed.clone(), self.next), self.restore.in_doubt())
            }
            Command::Reset if has_begun => {
                (self.is_ending, self.owed, self.restore) =
                    (true, Vec::new(), self.restore.in_doubt())
            }
            Command::Restore if has_begun => {
                if has_succeeded && self.restore == Restore::None {
                    gone = self.saved.1..self.next;
                }
                if self.restore != Restore::InUse || !served {
                    // Until it has ended, the cluster that serves may be the former one or the restored one.
                    self.owed = Vec::from_iter(
                        self.saved
                            .0
                            .iter()
                            .copied()
                            .filter(|it| has_succeeded || self.owed.contains(it)),
                    );
                }
                let promises_to_resume = outcome
                    .problems
                    .iter()
                    .any(|it| it.remedy.contains("it resumes"));
                self.restore = match outcome.started.contains(&"probe") {
                    _ if has_succeeded => Restore::None,
                    true if promises_to_resume => Restore::InUse,
                    _ => Restore::Begun,
                };
            }
            Command::RestoreFrom(_) if has_begun => {
                self.owed.retain(|_| !self.may_go_back);
                self.restore = if has_succeeded {
                    Restore::None
                } else {
                    Restore::Begun
                };
            }
            Command::Apply(_) | Command::Repair(_) if has_succeeded && is_whole => {
                (self.is_ending, self.restore) = (false, Restore::None)
            }
            Command::Apply(_) | Command::Repair(_) => self.restore = self.restore.in_doubt(),
            _ => {}
        }

        if !world.serves() {
            return Vec::new();
        }
        let has = |number: &u32| world.has_datum(&number.to_string());
        let lost = self
            .owed
            .iter()
            .filter(|it| !has(it))
            .map(|it| format!("the datum {it} is lost"));
        lost.chain(
            gone.filter(has)
                .map(|it| format!("the restore has left the later datum {it}")),
        )
        .collect()
    }
}

impl Restore {
    /// After a command that may have taken away its way to resume.
    fn in_doubt(self) -> Self {
        if self == Self::InUse {
            Self::Begun
        } else {
            self
        }
    }
}
