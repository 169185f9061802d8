//! A node's VIP backends and pod routes, after other nodes have changed.

use kbundle_protocol::Part;
use serde_json::Value;

use crate::model::HostId;

pub struct Reroute {
    pub host: HostId,
    pub name: String,
    pub vip: Option<Part>,
    pub routes: Option<Part>,
    /// Its part of the default pod network, and what its Node tells the others.
    pub bridge: Option<(Part, Value)>,
}
