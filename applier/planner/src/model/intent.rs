//! What a command means to do with the hosts.

use std::collections::BTreeMap;

use kbundle_bundles::Digest;
use kbundle_protocol::{Membership, Unfinished};

use super::host::{HostId, ObservedHost};
use crate::kube::{ClusterState, Record};

/// Decides which hosts a [`DesiredState`](super::DesiredState) is about, and how each stands with the cluster.
#[derive(Clone, Copy)]
pub enum Intent<'a> {
    /// Look at the selected hosts as they are.
    Inspect,
    /// The same, for these hosts only.
    InspectOnly(&'a [HostId]),
    /// Hosts join or are changed. One that was removed without being cleaned leaves first.
    Apply,
    Adopt(&'a Adoption),
    /// Nodes leave, and no host joins.
    Remove,
    /// The control planes leave their cluster, and start again from a backup.
    Restore(Snapshot),
    /// Members take the addresses that they have now.
    Readdress,
}

/// What `adopt` is to record.
pub struct Adoption {
    /// For the nodes that have none yet.
    pub memberships: BTreeMap<HostId, Membership>,
    /// `None` if an earlier run has written the cluster's.
    pub record: Option<Record>,
}

/// What planning needs to know of a backup.
#[derive(Debug, Clone, Copy)]
pub struct Snapshot {
    pub cluster_id: Option<Digest>,
    pub bytes: u64,
}

impl<'a> Intent<'a> {
    pub(super) fn selects(self, host: &ObservedHost) -> bool {
        match self {
            Self::InspectOnly(hosts) => hosts.contains(&host.id),
            Self::Adopt(_) => {
                let receipt = &host.facts.receipt;
                let resumes = receipt.membership.is_some()
                    && receipt.unfinished.contains(&Unfinished::Adoption);
                host.selected && (resumes || self.adopts(host).is_some())
            }
            Self::Remove => false,
            Self::Readdress => host.selected && host.has_joined(),
            Self::Inspect | Self::Apply | Self::Restore(_) => host.selected,
        }
    }

    /// The membership that this host is to get by adoption.
    pub(super) fn adopts(self, host: &ObservedHost) -> Option<&'a Membership> {
        match self {
            Self::Adopt(adoption) => adoption.memberships.get(&host.id),
            _ => None,
        }
    }

    /// The membership that counts for this host's plan.
    pub(super) fn membership(
        self,
        host: &'a ObservedHost,
        cluster: Option<&ClusterState>,
    ) -> Option<&'a Membership> {
        let membership = self.adopts(host).or(host.facts.receipt.membership.as_ref());
        membership.filter(|_| !self.rejoins(host, cluster))
    }

    /// Whether this host's life as a node is ended before it joins.
    pub(super) fn rejoins(self, host: &ObservedHost, cluster: Option<&ClusterState>) -> bool {
        match (self, cluster.zip(host.settled_membership())) {
            (Self::Restore(_), _) => {
                host.is_control_plane() && host.facts.receipt.membership.is_some()
            }
            (Self::Apply, Some((cluster, joined))) => {
                host.selected
                    && cluster.is_fenced(&joined.node)
                    && cluster.node(&joined.node).is_none()
            }
            _ => false,
        }
    }
}
