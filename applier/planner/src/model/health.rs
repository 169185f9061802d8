//! A host with its certificates and components.

use std::net::SocketAddr;

use kbundle_protocol::Vitals;

use super::{certificate::Certificate, host::ObservedHost, node};
use crate::kube::ApiEndpoint;

/// What a host shows of its health, without asking the cluster.
pub struct HostHealth<'a> {
    pub host: &'a ObservedHost,
    pub name: String,
    pub vitals: Vitals,
    pub certificates: Vec<Certificate>,
}

impl HostHealth<'_> {
    pub fn is_control_plane(&self) -> bool {
        self.host.is_control_plane()
    }

    /// Whether it has joined a cluster, to the end.
    pub fn is_member(&self) -> bool {
        let facts = &self.host.facts;
        let finished = facts
            .receipt
            .membership
            .as_ref()
            .is_none_or(|it| it.stage == kbundle_protocol::Stage::Done);
        finished && facts.kubernetes.ca.is_some()
    }

    pub fn endpoint(&self) -> Option<ApiEndpoint> {
        let address: SocketAddr = self.host.facts.kubernetes.api_server?;
        self.is_member().then_some(ApiEndpoint {
            host: self.host.id,
            address,
        })
    }

    pub fn kubelet_runs(&self) -> bool {
        self.host
            .facts
            .listening_ports
            .contains(&node::KUBELET_PORT)
    }
}
