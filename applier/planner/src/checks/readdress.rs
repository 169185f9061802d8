//! What blocks `readdress`, or makes it restart etcd from one member's data.

use kbundle_manifests::Check;
use kbundle_protocol::Unfinished;

use crate::{
    Problem,
    model::{DesiredState, ObservedHost},
};

pub fn unfinished(host: &ObservedHost) -> Option<Problem> {
    // Going back from those would put files with the former address in place.
    let is_other = |it: &Unfinished| !matches!(it, Unfinished::Address | Unfinished::Return);
    let remedy = "give it its former address, and finish that with `kbundle apply`; or replace it, with `kbundle remove`";
    host.facts.receipt.unfinished.iter().any(is_other).then(|| {
        Problem::new(
            Check::Unfinished,
            "another change to it is unfinished",
            remedy,
        )
    })
}

/// etcd lets no member have an address that it lists for another.
pub fn takes_anothers_address(desired: &DesiredState) -> bool {
    let mut moving = desired
        .selected()
        .filter(|it| it.is_control_plane() && it.host.is_moving());
    moving.any(|node| {
        desired
            .etcd_members()
            .any(|it| it.is_at(node.ip()) && it.name != node.name.as_str())
    })
}
