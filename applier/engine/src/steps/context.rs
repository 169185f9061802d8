//! What the steps of one run share.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use kbundle_planner::{
    diff::NodeDiff,
    kube::Record,
    model::{DesiredState, HostId, Node},
};
use kbundle_protocol::{Configure, PartKind, Peers, ReadBlob, Secret, Unfinished};
use tokio::{
    sync::{Mutex, OnceCell},
    time::Instant,
};

use super::deliver::Delivery;
use crate::{
    bundle_source::BundleSource,
    fleet::Fleet,
    kube::{self, api::Api, drain},
    operator::Operator,
    session::Session,
    transport::Agent,
};

pub struct ApplyContext<'a> {
    pub desired: &'a DesiredState<'a>,
    pub diffs: &'a [NodeDiff<'a>],
    pub fleet: &'a Fleet<'a>,
    pub api: &'a Api<'a>,
    pub source: &'a BundleSource<'a>,
    pub operator: &'a Operator,
    pub verbosity: u8,
    pub credentials: Credentials,
    pub delivery: Delivery<'a>,
    /// The Nodes once all have joined, read once for every host's routes.
    pub joined: OnceCell<Peers>,
    /// The images that workloads name, read once for every host's collection.
    pub images_in_use: OnceCell<Vec<String>>,
    /// The cluster's record as this run last wrote it.
    pub record: RefCell<Record>,
    /// What the last probe of each host could not show.
    pub unproven: RefCell<BTreeMap<HostId, String>>,
    pub turns: drain::Turns,
    pub has_probed: Cell<bool>,
    /// The kinds of change after which a node has passed the probe.
    pub proven_changes: RefCell<BTreeSet<Unfinished>>,
}

impl<'a> ApplyContext<'a> {
    pub fn new(
        desired: &'a DesiredState<'a>,
        diffs: &'a [NodeDiff<'a>],
        session: &'a Session<'a>,
        source: &'a BundleSource<'a>,
        verbosity: u8,
    ) -> Self {
        Self {
            desired,
            diffs,
            unproven: Default::default(),
            turns: Default::default(),
            has_probed: Cell::default(),
            proven_changes: Default::default(),
            fleet: session.fleet,
            api: &session.api,
            source,
            operator: &session.access.operator,
            verbosity,
            credentials: Default::default(),
            delivery: Delivery::default(),
            joined: Default::default(),
            images_in_use: Default::default(),
            record: RefCell::new(desired.settings.record.clone()),
        }
    }

    pub async fn amend_record(&self, amend: impl FnOnce(&mut Record)) -> Result<()> {
        amend(&mut self.record.borrow_mut());
        let record = self.record.borrow().clone();
        kube::write_record(self.api, &record).await
    }

    /// Has the host set up one of its parts, if it has such a part.
    pub async fn configure(&self, diff: &NodeDiff<'_>, part: PartKind) -> Result<()> {
        match diff.part(part).cloned() {
            Some(part) => self.agent(diff.node).call(Configure { part }).await,
            None => Ok(()),
        }
    }

    pub async fn stored(&self, node: &Node<'_>, blob: kbundle_bundles::Blob) -> Result<Vec<u8>> {
        Ok(hex::decode(
            self.agent(node).call(ReadBlob { blob }).await?.expose(),
        )?)
    }

    pub fn agent(&self, node: &Node) -> &'a Agent {
        self.fleet.agent(node.id())
    }
}

/// The time limit for work that grows with the host's share of the bundle: ten minutes, and a second for each megabyte.
pub fn time_for(diff: &NodeDiff) -> Duration {
    Duration::from_secs(600 + (diff.artifacts.size() >> 20))
}

/// The credentials that a run has made for joins.
#[derive(Default)]
pub struct Credentials {
    pub token: Mutex<Option<(Secret, Instant)>>,
    pub upload: Mutex<Option<(Secret, Instant)>>,
    pub made: Cell<bool>,
    /// Stays set when Ctrl-C leaves kubeadm uploading.
    pub uploading: Cell<bool>,
}

impl Credentials {
    pub fn were_made(&self) -> bool {
        self.made.get()
    }
}
