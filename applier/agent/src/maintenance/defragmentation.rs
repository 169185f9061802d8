//! Gives the free pages in this member's database back, one member at a time.

use std::time::Duration;

use anyhow::Result;
use kbundle_protocol::{Server, etcd_quota};

use super::{Outcome, host_lock, lease::Lease};
use crate::kube::{
    control_plane::ControlPlane,
    etcd::{Etcd, Status},
    http::Json,
};

/// Less is not worth the pause.
const WORTHWHILE: u64 = 100_000_000;

/// Free pages count against the quota, so near it a smaller share is enough.
fn is_needed(
    Status {
        bytes, used_bytes, ..
    }: Status,
    quota: u64,
) -> bool {
    let free = bytes.saturating_sub(used_bytes);
    (free > bytes / 2 && free > WORTHWHILE) || (bytes > quota / 4 * 3 && free > bytes / 4)
}

pub fn attempt(host: &ControlPlane, turn: &mut Lease) -> Result<Outcome> {
    let Some(pod) = host.etcd() else {
        return Ok(Outcome::Settled);
    };
    let etcd = Etcd::at(Etcd::own_address(pod)?)?;
    if !etcd
        .status()
        .is_ok_and(|status| is_needed(status, etcd_quota(&pod.flags)))
    {
        return Ok(Outcome::Settled);
    }
    let Some(_lock) = host_lock()? else {
        return Ok(Outcome::WaitsFor("a run of kbundle to end"));
    };
    let is_healthy =
        |member: Option<_>| member.is_some_and(|it| Etcd::at(it).is_ok_and(|it| it.is_healthy()));
    if !etcd.members()?.into_iter().all(is_healthy) {
        return Ok(Outcome::WaitsFor("every member of etcd to be healthy"));
    }
    let (api, node) = (
        Json::new(Server::Api, host.api, Duration::from_secs(10))?,
        &host.membership.node,
    );
    if !turn.claim(&api, node, &|| true).unwrap_or(false) {
        return Ok(Outcome::WaitsFor(
            "its turn, which takes an API that can write",
        ));
    }
    let result = etcd.defragment();
    result.and(turn.release(&api, node))?;
    eprintln!("defragmented etcd to {} bytes", etcd.status()?.bytes);
    Ok(Outcome::Settled)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_needed_when_much_is_free_or_the_quota_is_near() {
        let is_needed = |(bytes, used): (u64, u64)| {
            super::is_needed(
                super::Status {
                    revision: 1,
                    bytes: bytes << 20,
                    used_bytes: used << 20,
                },
                2 << 30,
            )
        };
        assert_eq!(
            [(90, 5), (400, 250), (400, 150), (1800, 1300), (1800, 1700)].map(is_needed),
            [false, false, true, true, false]
        );
    }
}
