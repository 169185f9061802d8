//! A host with its certificates and components.

use std::net::SocketAddr;

use kbundle_protocol::Vitals;

use super::{certificate::Certificate, host::ObservedHost};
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

    pub fn endpoint(&self) -> Option<ApiEndpoint> {
        let address: SocketAddr = self.host.facts.kubernetes.api_server?;
        self.host.has_joined().then_some(ApiEndpoint {
            host: self.host.id,
            address,
        })
    }
}
