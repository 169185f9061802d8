//! A host with its certificates and components.

use std::net::SocketAddr;

use kbundle_manifests::inventory::Role;
use kbundle_protocol::Vitals;

use crate::kube::Voice;
use super::{certificate::Certificate, host::Observed, node};

/// A host that answered.
pub struct Examined<'a> {
    /// Its place in the fleet.
    pub index: usize,
    pub observed: &'a Observed,
    pub name: String,
    pub vitals: Vitals,
    pub certificates: Vec<Certificate>,
}

impl Examined<'_> {
    pub fn is_control_plane(&self) -> bool {
        self.observed.host.role == Role::ControlPlane
    }

    /// It has joined a cluster, to the end.
    pub fn is_member(&self) -> bool {
        let facts = &self.observed.facts;
        let finished = facts
            .receipt
            .membership
            .as_ref()
            .is_none_or(|it| it.stage == kbundle_protocol::Stage::Done);
        finished && facts.kubernetes.ca.is_some()
    }

    pub fn voice(&self) -> Option<Voice> {
        let address: SocketAddr = self.observed.facts.kubernetes.api_server?;
        self.is_member().then_some(Voice {
            host: self.index,
            address,
        })
    }

    pub fn kubelet_runs(&self) -> bool {
        self.observed
            .facts
            .listening_ports
            .contains(&node::KUBELET_PORT)
    }
}
