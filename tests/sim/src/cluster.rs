//! One cluster: its etcd, and what its controllers remember.

use std::{collections::BTreeMap, net::IpAddr};

use crate::store::Store;

#[derive(Clone)]
pub struct Member {
    pub id: u64,
    pub name: String,
    pub ip: IpAddr,
}

#[derive(Clone, Default)]
pub struct Etcd {
    pub members: Vec<Member>,
    pub store: Store,
    /// That of the restore which made it.
    pub token: String,
    /// It refuses writes until its alarm is cleared.
    pub is_full: bool,
    /// The controller manager hands out pod ranges in turn, and forgets its place when it restarts.
    pub next_range: u16,
    /// The host that leads, by component.
    pub leaders: BTreeMap<&'static str, usize>,
}
