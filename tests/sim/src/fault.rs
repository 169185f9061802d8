//! Makes one change of a command fail, or ends the command there.

use std::sync::Arc;

use tokio::sync::Notify;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The host refuses the change.
    Failure(Moment),
    /// The operator's process dies with the change made, or kubeadm part-way.
    Kill(Moment),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// The first change once this many steps have started before.
    Step(usize),
    /// The same, for the first step of this name.
    Named(&'static str),
    /// After this many changes.
    Change(usize),
}

#[derive(Clone, Default)]
pub struct Injection {
    pub fault: Option<Fault>,
    pub killed: Arc<Notify>,
    pub is_dead: bool,
    /// The names of the steps that have started.
    pub steps: Vec<&'static str>,
    pub changes: usize,
}

impl Injection {
    /// The fault for the change that is being asked for.
    pub fn strike(&mut self) -> Option<Fault> {
        self.changes += 1;
        self.fault.take_if(
            |(Fault::Failure(moment) | Fault::Kill(moment))| match *moment {
                Moment::Step(before) => self.steps.len() > before,
                Moment::Named(name) => self.steps.contains(&name),
                Moment::Change(before) => self.changes > before,
            },
        )
    }
}
