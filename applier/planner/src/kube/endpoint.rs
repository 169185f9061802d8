//! Where a control plane serves.

use std::net::SocketAddr;

use crate::model::HostId;

/// A control plane, by its place in the fleet, and where its API server listens.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ApiEndpoint {
    pub host: HostId,
    pub address: SocketAddr,
}

pub const ETCD_PORT: u16 = 2379;
