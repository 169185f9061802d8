//! The plan of `rotate secrets-key`. Every API server can read with a key before any writes with it, and until none is left that needs it.
//!
//! The control planes' files show how far an earlier run got.

use std::collections::BTreeSet;

use kbundle_manifests::Check;

use super::{
    Plan, Work,
    apply::{self, Action, ProbeAfter},
};
use crate::{
    Problem,
    diff::{NodeDiff, change::Change},
    model::DesiredState,
    render::encryption::{Key, Keyring},
};

pub struct Rotation {
    pub new: Key,
    old: Vec<Key>,
    /// One for each control plane. All are `None` where encryption is off.
    present: Vec<Option<Keyring>>,
    pub resumes: bool,
}

impl Rotation {
    /// `secret` is for the new key, unless an earlier run has made one.
    pub fn new(present: Vec<Option<Keyring>>, secret: [u8; 32]) -> Result<Self, Problem> {
        let rings = || present.iter().flatten();
        let mut old = Vec::from_iter(BTreeSet::from_iter(rings().flat_map(|it| it.keys.clone())));
        if old.windows(2).any(|pair| pair[0].number == pair[1].number) {
            let remedy = "copy the file that can read the Secrets to the others, and restart their API servers";
            return Err(Problem::new(
                Check::Encryption,
                "the control planes have different keys of one name",
                remedy,
            ));
        }
        let resumes = old.len() > 1 || rings().any(|it| !it.encrypts);
        let fresh = Key::new(
            old.last().map_or(0, |it| it.number).saturating_add(1),
            secret,
        );
        let new = old.pop_if(|_| resumes).unwrap_or(fresh);
        Ok(Self {
            new,
            old,
            present,
            resumes,
        })
    }

    /// Whether some control plane has yet to encrypt at all.
    pub fn turns_on(&self) -> bool {
        self.present
            .iter()
            .any(|it| it.as_ref().is_none_or(|it| !it.encrypts))
    }
}

pub enum Task<'a> {
    /// As in `apply`.
    Apply(apply::Task<'a>),
    /// Writes a control plane's file and, unless it has not used one yet, restarts its API server.
    Give(&'a NodeDiff<'a>, Phase, Keyring),
    /// Tells `status` whether a rotation is under way.
    Note {
        rotating: bool,
    },
    /// From here on, the API servers' settings name the file.
    Record,
    Rewrite,
    /// Drops etcd's earlier versions of the Secrets.
    Purge,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Place,
    Offer,
    Use,
    Retire,
}

impl Work for Task<'_> {
    fn host(&self) -> Option<String> {
        match self {
            Self::Apply(task) => task.host(),
            Self::Give(diff, ..) => Some(diff.node.name.to_string()),
            Self::Note { .. } | Self::Record | Self::Rewrite | Self::Purge => None,
        }
    }
}

pub fn plan<'a>(
    desired: &DesiredState,
    diffs: &'a [NodeDiff<'a>],
    rotation: &Rotation,
) -> Plan<Task<'a>> {
    let Rotation {
        new,
        old,
        present,
        resumes,
    } = rotation;
    let usual = |diff, action| Task::Apply(apply::Task::OnHost(diff, action));
    let mut tasks = vec![Task::Note { rotating: true }];
    // One that writes with the new key shows that all have read it.
    if !present.iter().flatten().any(|it| it.writer() == Some(new)) {
        let mut unset = Vec::new();
        for (diff, own) in diffs.iter().zip(present) {
            let mut ring = own.clone().unwrap_or(Keyring {
                keys: Vec::new(),
                encrypts: false,
            });
            ring.keys.retain(|key| key != new);
            ring.keys.push(new.clone());
            let is_unset = Change::of(desired, diff).settings.is_some();
            tasks.push(Task::Give(
                diff,
                if is_unset { Phase::Place } else { Phase::Offer },
                ring,
            ));
            unset.extend(is_unset.then(|| usual(diff, Action::Reconfigure)));
        }
        if rotation.turns_on() {
            tasks.push(Task::Record);
            tasks.extend(unset);
            tasks.extend(
                diffs
                    .first()
                    .map(|diff| usual(diff, Action::SetConfig { upgrades: false })),
            );
        }
    }
    let both = Keyring {
        keys: [std::slice::from_ref(new), old].concat(),
        encrypts: true,
    };
    tasks.extend(
        diffs
            .iter()
            .map(|diff| Task::Give(diff, Phase::Use, both.clone())),
    );
    tasks.extend([Task::Rewrite, Task::Purge]);
    let retiring = diffs.iter().filter(|_| !old.is_empty());
    tasks.extend(retiring.map(|diff| Task::Give(diff, Phase::Retire, Keyring::of(new.clone()))));
    tasks.push(Task::Note { rotating: false });
    // A control plane's kubelet takes a while to find its API server again.
    let probed = diffs
        .iter()
        .filter(|it| desired.can_run_pods() && !it.node.waives(Check::Probe));
    tasks.extend(probed.map(|diff| usual(diff, Action::Probe(ProbeAfter::Run))));
    let last = diffs
        .last()
        .filter(|it| apply::awaits_workers(desired, it.node));
    tasks.extend(last.map(|diff| usual(diff, Action::AwaitWorkers)));

    let (mut plan, mut last) = (Plan::default(), None);
    for task in tasks {
        let restarts = match task {
            Task::Give(_, phase, _) => phase != Phase::Place,
            Task::Apply(apply::Task::OnHost(_, action)) => matches!(action, Action::Reconfigure),
            _ => false,
        };
        let id = plan.add(task, [last]);
        last = Some(id);
        plan.steps[id].disruptive = restarts;
        plan.steps[id]
            .details
            .extend(restarts.then(|| "restart kube-apiserver".to_owned()));
    }
    plan.warnings
        .push("earlier backups keep the Secrets as they were".to_owned());
    plan.warnings
        .extend(resumes.then(|| "this finishes a rotation that was cut off".to_owned()));
    plan.warnings.extend(
        (diffs.len() == 1).then(|| "the only API server is away for each restart".to_owned()),
    );
    for step in plan
        .steps
        .iter_mut()
        .filter(|it| matches!(it.task, Task::Purge))
    {
        step.deletes = vec!["etcd's history, with the Secrets' earlier versions".to_owned()];
    }
    plan
}
