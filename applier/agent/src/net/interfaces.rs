//! The addresses on the host's interfaces.

use std::{net::IpAddr, os::unix::net::UnixDatagram};

use anyhow::{Context, Result};
use ipnet::IpNet;
use kbundle_protocol::InterfaceAddress;
use netlink_packet_core::Parseable;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::{io::Errno, net::netdevice::index_to_name};

use super::netlink::{Netlink, encode};

const RTM_GETADDR: u16 = 22;

/// Every address of the host, loopback and link-local ones too, but not the floating IP.
pub fn addresses() -> Result<Vec<InterfaceAddress>> {
    // Any socket can ask for the names in its network namespace.
    let socket = UnixDatagram::unbound().context("cannot open a socket")?;
    let mut named = Vec::new();
    let floating = crate::maintenance::floating_ip().map(IpNet::from);
    for (index, address) in by_index()?
        .into_iter()
        .filter(|(_, it)| Some(*it) != floating)
    {
        match index_to_name(&socket, index) {
            Ok(interface) => named.push(InterfaceAddress { interface, address }),
            // Pods' interfaces come and go.
            Err(Errno::NODEV) => {}
            Err(error) => {
                return Err(error)
                    .with_context(|| format!("cannot name the interface of {address}"));
            }
        }
    }
    Ok(named)
}

/// Each address, after its interface's index.
pub(super) fn by_index() -> Result<Vec<(u32, IpNet)>> {
    let replies = Netlink::open(NETLINK_ROUTE)
        .and_then(|netlink| netlink.dump(RTM_GETADDR, &encode(&AddressMessage::default())))
        .context("cannot list the host's addresses")?;
    let mut found = Vec::new();
    for reply in replies {
        let message = AddressMessage::parse(reply.as_slice())
            .context("cannot read an address from the kernel")?;
        let (mut local, mut plain) = (None, None);
        for attribute in message.attributes {
            match attribute {
                AddressAttribute::Local(ip) => local = Some(ip),
                AddressAttribute::Address(ip) => plain = Some(ip),
                _ => {}
            }
        }
        // Where both are given, the plain one is the peer's.
        if let Some(ip) = local.or(plain) {
            found.push((
                message.header.index,
                IpNet::new(ip, message.header.prefix_len)?,
            ));
        }
    }
    Ok(found)
}

/// The index of the interface whose network has this address.
pub(super) fn toward(ip: IpAddr) -> Result<u32> {
    let found = by_index()?
        .into_iter()
        .find(|(_, own)| own.contains(&ip) && own.addr() != ip);
    Ok(found
        .with_context(|| format!("{ip} is on none of the host's networks"))?
        .0)
}
