//! Tells cheaply whether the packet rules have changed.

use std::fs;

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::Netlink;

const NFT_MSG_GETGEN: u16 = 10 << 8 | 16;
const LEGACY_TABLES: [&str; 2] = [
    "/proc/thread-self/net/ip_tables_names",
    "/proc/thread-self/net/ip6_tables_names",
];

/// The number that the kernel raises with each change to nftables.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Generation([u8; 4]);

impl Generation {
    /// Whether the host also has tables of iptables' legacy backend.
    pub fn misses_some() -> bool {
        let has_any = |list| fs::read(list).is_ok_and(|names| !names.is_empty());
        LEGACY_TABLES.into_iter().any(has_any)
    }

    /// `None` without nftables.
    pub fn read() -> Option<Self> {
        let replies = Netlink::open(NETLINK_NETFILTER)
            .ok()?
            .request(NFT_MSG_GETGEN, 0, &[0; 4])
            .ok()?;
        // It follows the message's header and its attribute's.
        Some(Self(replies.first()?.get(8..12)?.try_into().ok()?))
    }
}
