//! What the steps of one run share.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use kbundle_planner::{
    diff::NodeDiff,
    kube::{Record, admission::fence_name, objects::KubeNode},
    model::{DesiredState, Node},
    plan::apply::Safeguard,
};
use kbundle_protocol::{Configure, Import, Install, ReadBlob, Unfinished};
use tokio::sync::OnceCell;

use super::{credentials, deliver::Delivery, dns};
use crate::{
    bundle_source::BundleSource,
    fleet::Fleet,
    kube::{self, admission, api::Api, drain},
    operator::Operator,
    session::Session,
    transport::Agent,
};

pub struct ApplyContext<'a> {
    pub desired: &'a DesiredState<'a>,
    pub hosts: &'a [NodeDiff<'a>],
    pub fleet: &'a Fleet<'a>,
    pub api: &'a Api<'a>,
    pub source: &'a BundleSource<'a>,
    pub operator: &'a Operator,
    pub verbosity: u8,
    pub credentials: credentials::Credentials,
    pub delivery: Delivery<'a>,
    /// The Nodes once all have joined, read once for every host's routes.
    pub joined: OnceCell<Vec<KubeNode>>,
    /// The images that workloads name, read once for every host's collection.
    pub images_in_use: OnceCell<Vec<String>>,
    /// The cluster's record as this run last wrote it.
    pub record: RefCell<Record>,
    /// What the last probe of each host could not show.
    pub unproven: RefCell<BTreeMap<usize, String>>,
    pub turns: drain::Turns,
    pub has_probed: Cell<bool>,
    /// The kinds of change after which a node has passed the probe.
    pub proven_changes: RefCell<BTreeSet<Unfinished>>,
}

impl<'a> ApplyContext<'a> {
    pub fn new(
        desired: &'a DesiredState<'a>,
        hosts: &'a [NodeDiff<'a>],
        session: &'a Session<'a>,
        source: &'a BundleSource<'a>,
        verbosity: u8,
    ) -> Self {
        Self {
            desired,
            hosts,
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

    pub async fn set_safeguards(&self) -> Result<()> {
        for safeguard in kbundle_planner::plan::apply::safeguards(self.desired) {
            match safeguard {
                Safeguard::RequireSigners => {
                    self.amend_record(|record| record.signers.clone_from(&self.desired.signers))
                        .await?
                }
                Safeguard::RefuseNetworkPolicies(refused) => {
                    admission::set_network_policies_refused(self.api, refused).await?
                }
                Safeguard::DnsBudget => dns::give_budget(self).await?,
                Safeguard::Unfence(node) => admission::lift(self.api, &fence_name(&node)).await?,
            }
        }
        Ok(())
    }

    pub async fn install(&self, host: &NodeDiff<'_>) -> Result<()> {
        let install = Install {
            bundle: self.source.id,
            blobs: host.artifacts.blobs(),
            generation: host.artifacts.generation.clone(),
        };
        self.agent(host.node)
            .send(install, &[], time_for(host))
            .await
    }

    pub async fn import(&self, host: &NodeDiff<'_>) -> Result<()> {
        match host.artifacts.images.clone() {
            Some(set) => {
                self.agent(host.node)
                    .send(Import { set }, &[], time_for(host))
                    .await
            }
            None => Ok(()),
        }
    }

    /// Nothing happens if the host has no such part.
    pub async fn configure(&self, host: &NodeDiff<'_>, part: &str) -> Result<()> {
        match host.part(part).cloned() {
            Some(part) => self.agent(host.node).call(Configure { part }).await,
            None => Ok(()),
        }
    }

    pub async fn stored(&self, node: &Node<'_>, blob: kbundle_bundles::Blob) -> Result<Vec<u8>> {
        Ok(hex::decode(
            self.agent(node).call(ReadBlob { blob }).await?.expose(),
        )?)
    }

    pub fn agent(&self, node: &Node) -> &'a Agent {
        self.fleet.agent(node.index)
    }
}

/// For work that grows with the host's share of the bundle: ten minutes, and a second for each megabyte.
pub fn time_for(host: &NodeDiff) -> Duration {
    Duration::from_secs(600 + (host.artifacts.size() >> 20))
}
