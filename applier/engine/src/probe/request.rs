//! What to probe, and how strictly.

use std::time::Duration;

use kbundle_planner::model::{DesiredState, Node};

use crate::{fleet::Fleet, kube::api::Api};

pub struct Probe<'a> {
    pub desired: &'a DesiredState<'a>,
    pub fleet: &'a Fleet<'a>,
    pub api: &'a Api<'a>,
    pub node: &'a Node<'a>,
    pub limit: Duration,
    /// Off where CoreDNS is known to be down, which is not this node's doing.
    pub resolves: bool,
    /// Some nodes are not in the run, and may have no route to its pods.
    pub may_be_unrouted: bool,
    /// Also see that the control plane makes and schedules pods.
    pub schedules: bool,
}

impl<'a> Probe<'a> {
    /// Strict, and with DNS if the cluster had that when the run began.
    pub fn new(
        desired: &'a DesiredState<'a>,
        fleet: &'a Fleet<'a>,
        api: &'a Api<'a>,
        node: &'a Node<'a>,
        limit: Duration,
    ) -> Self {
        let resolves = desired
            .cluster
            .is_some_and(|cluster| !cluster.dns_servers.is_empty());
        Self {
            desired,
            fleet,
            api,
            node,
            limit,
            resolves,
            may_be_unrouted: false,
            schedules: false,
        }
    }
}
