//! The other machines on the host's segments: who has an address, and telling them that this host has it now.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6, UdpSocket},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sys::socket::{LinkAddr, MsgFlags};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, socket_with};

use super::{
    interfaces,
    netlink::{Netlink, attribute, family_and_octets},
};

const RTM_DELNEIGH: u16 = 29;
const RTM_GETNEIGH: u16 = 30;
const NDA_DST: u16 = 1;
const NUD_REACHABLE: u16 = 2;
const DISCARD_PORT: u16 = 9;

/// Whether a machine answers for `ip` by ARP or neighbour discovery, which it does also behind a firewall.
pub fn has(ip: IpAddr) -> Result<bool> {
    let (netlink, (family, octets)) = (Netlink::open(NETLINK_ROUTE)?, family_and_octets(ip));
    let header = [
        [family, 0, 0, 0],
        interfaces::toward(ip)?.to_ne_bytes(),
        [0; 4],
    ]
    .concat();
    let destination = attribute(NDA_DST, &octets);
    // The kernel asks at once only about an address that it does not know, as is usual here.
    netlink
        .request(RTM_DELNEIGH, 0, &[&header[..], &destination].concat())
        .ok();
    let any: IpAddr = if ip.is_ipv6() {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    UdpSocket::bind((any, 0))?
        .send_to(&[], (ip, DISCARD_PORT))
        .with_context(|| format!("cannot send to {ip}"))?;
    let has_answered = |entry: &Vec<u8>| {
        entry.get(8..10) == Some(&NUD_REACHABLE.to_ne_bytes())
            && entry.windows(destination.len()).any(|it| it == destination)
    };
    // Long enough for its second question.
    for _ in 0..12 {
        thread::sleep(Duration::from_millis(100));
        if netlink
            .dump(RTM_GETNEIGH, &[family, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])?
            .iter()
            .any(has_answered)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Sends a gratuitous ARP, or an unsolicited neighbour advertisement.
pub fn announce(ip: IpAddr) -> Result<()> {
    let index = interfaces::toward(ip)?;
    let mut links =
        nix::ifaddrs::getifaddrs()?.filter_map(|it| it.address?.as_link_addr().copied());
    let link: Option<LinkAddr> = links.find(|it| it.ifindex() == index as usize);
    let (link, mac) = link
        .and_then(|it| Some((it, it.addr()?)))
        .context("the interface has no hardware address")?;
    let open =
        |family, protocol| socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol);
    match ip {
        IpAddr::V4(ip) => {
            // The frame's type, and the header of a request for IPv4 on Ethernet.
            let arp = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
            let frame = [
                &[0xff; 6][..],
                &mac,
                &arp,
                &mac,
                &ip.octets(),
                &[0; 6],
                &ip.octets(),
            ]
            .concat();
            nix::sys::socket::sendto(
                open(AddressFamily::PACKET, None)?.as_raw_fd(),
                &frame,
                &link,
                MsgFlags::empty(),
            )?;
        }
        IpAddr::V6(ip) => {
            // With the flags "router" and "override". The kernel fills the checksum in.
            let message = [
                &[136, 0, 0, 0, 0xa0, 0, 0, 0][..],
                &ip.octets(),
                &[2, 1],
                &mac,
            ]
            .concat();
            let socket = open(AddressFamily::INET6, Some(ipproto::ICMPV6))?;
            nix::sys::socket::setsockopt(
                &socket,
                nix::sys::socket::sockopt::Ipv6MulticastHops,
                &255,
            )?;
            let all_nodes =
                SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, index);
            rustix::net::sendto(&socket, &message, SendFlags::empty(), &all_nodes)?;
        }
    }
    Ok(())
}
