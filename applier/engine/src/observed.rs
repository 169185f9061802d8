//! A host with its facts.

use std::net::IpAddr;

use kbundle_bundles::Platform;
use kbundle_manifests::inventory::Host;
use kbundle_protocol::Facts;

/// What a host said about itself.
#[derive(Debug, Clone)]
pub struct Observed {
    pub host: Host,
    /// Whether this run may change it. The others are control planes, there to be asked.
    pub selected: bool,
    pub platform: Platform,
    pub arrival: Option<IpAddr>,
    pub facts: Facts,
    /// The least and the most seconds by which its clock can be ahead of the operator's.
    pub clock: (f64, f64),
}
