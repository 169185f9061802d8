//! Gives the host an address that is its own only for as long as it keeps saying so.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::io::Errno;

use super::{
    interfaces,
    netlink::{Netlink, attribute, family_and_octets},
};

const RTM_NEWADDR: u16 = 20;
const RTM_DELADDR: u16 = 21;
const IFA_LOCAL: u16 = 2;
const IFA_CACHEINFO: u16 = 6;
const IFA_F_NODAD: u8 = 2;
/// The kernel drops it after this many seconds, so a service that has died does not keep it.
const LIFETIME: u32 = 3;

pub fn hold(ip: IpAddr) -> Result<()> {
    // It is never preferred, so the host's own connections do not come from it.
    let times = [0, LIFETIME, 0, 0].map(u32::to_ne_bytes).concat();
    let request = send(
        RTM_NEWADDR,
        NLM_F_CREATE | NLM_F_REPLACE,
        ip,
        interfaces::toward(ip)?,
        &attribute(IFA_CACHEINFO, &times),
    );
    request.with_context(|| format!("cannot add {ip}"))
}

pub fn give_up(ip: IpAddr) -> Result<()> {
    match send(RTM_DELADDR, 0, ip, interfaces::toward(ip)?, &[]) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::ADDRNOTAVAIL) => Ok(()),
        result => result.with_context(|| format!("cannot remove {ip}")),
    }
}

fn send(kind: u16, flags: u16, ip: IpAddr, interface: u32, more: &[u8]) -> io::Result<()> {
    let (family, octets) = family_and_octets(ip);
    let header = [
        [family, 8 * octets.len() as u8, IFA_F_NODAD, 0],
        interface.to_ne_bytes(),
    ]
    .concat();
    let message = [&header, &attribute(IFA_LOCAL, &octets), more].concat();
    Netlink::open(NETLINK_ROUTE)?
        .request(kind, flags, &message)
        .map(drop)
}
