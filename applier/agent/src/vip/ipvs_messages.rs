//! The attributes of IPVS's generic netlink family, numbered as in `linux/ip_vs.h`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{DefaultNla, NLA_F_NESTED, NlasIterator};

use crate::net::netlink::encode;

#[derive(Debug, Clone, Copy)]
pub enum Command {
    NewService = 1,
    SetService = 2,
    DeleteService = 3,
    GetService = 4,
    NewDestination = 5,
    SetDestination = 6,
    DeleteDestination = 7,
    GetDestination = 8,
}

const SERVICE: u16 = 1;
const SERVICE_FAMILY: u16 = 1;
const SERVICE_PROTOCOL: u16 = 2;
const SERVICE_ADDRESS: u16 = 3;
const SERVICE_PORT: u16 = 4;
const SERVICE_SCHEDULER: u16 = 6;
const SERVICE_FLAGS: u16 = 7;
const SERVICE_TIMEOUT: u16 = 8;
const SERVICE_NETMASK: u16 = 9;

const DESTINATION: u16 = 2;
const DESTINATION_ADDRESS: u16 = 1;
const DESTINATION_PORT: u16 = 2;
const DESTINATION_FORWARDING: u16 = 3;
const DESTINATION_WEIGHT: u16 = 4;
const DESTINATION_UPPER_THRESHOLD: u16 = 5;
const DESTINATION_LOWER_THRESHOLD: u16 = 6;
const DESTINATION_FAMILY: u16 = 11;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const TCP: u16 = 6;
const FORWARD_BY_NAT: u32 = 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    pub server: SocketAddr,
    pub weight: u32,
    forwarding: u32,
}

/// A TCP service. The kernel reads the scheduler and what follows only when it creates or changes one.
pub fn service(vip: SocketAddr, scheduler: &str) -> DefaultNla {
    let (family, address) = family_and_address(vip.ip());
    // IPv4 gives a mask here, IPv6 a prefix length.
    let netmask: u32 = if vip.is_ipv4() { u32::MAX } else { 128 };
    // A value and a mask: every flag is cleared.
    let flags = [0, u32::MAX].map(u32::to_ne_bytes).concat();
    nest(
        SERVICE,
        &[
            (SERVICE_FAMILY, &family.to_ne_bytes()),
            (SERVICE_PROTOCOL, &TCP.to_ne_bytes()),
            (SERVICE_ADDRESS, &address),
            (SERVICE_PORT, &vip.port().to_be_bytes()),
            (SERVICE_SCHEDULER, format!("{scheduler}\0").as_bytes()),
            (SERVICE_FLAGS, &flags),
            (SERVICE_TIMEOUT, &0_u32.to_ne_bytes()),
            (SERVICE_NETMASK, &netmask.to_ne_bytes()),
        ],
    )
}

/// The address of the service in a reply, and the attribute that names it. One known by a firewall mark has neither.
pub fn listed_service(reply: &[u8]) -> Option<(SocketAddr, DefaultNla)> {
    let fields = find(reply, SERVICE).ok()?;
    let ip = match u16::from_ne_bytes(leading(&fields, SERVICE_FAMILY).ok()?) {
        AF_INET => IpAddr::from(leading::<4>(&fields, SERVICE_ADDRESS).ok()?),
        _ => IpAddr::from(leading::<16>(&fields, SERVICE_ADDRESS).ok()?),
    };
    let port = leading::<2>(&fields, SERVICE_PORT).ok()?;
    let (family, address) = family_and_address(ip);
    let service = nest(
        SERVICE,
        &[
            (SERVICE_FAMILY, &family.to_ne_bytes()),
            (SERVICE_PROTOCOL, &find(&fields, SERVICE_PROTOCOL).ok()?),
            (SERVICE_ADDRESS, &address),
            (SERVICE_PORT, &port),
        ],
    );
    Some(((ip, u16::from_be_bytes(port)).into(), service))
}

/// The scheduler of the service in a reply.
pub fn scheduler(reply: &[u8]) -> Result<String> {
    let name = find(&find(reply, SERVICE)?, SERVICE_SCHEDULER)?;
    Ok(String::from_utf8_lossy(&name)
        .trim_end_matches('\0')
        .to_owned())
}

impl Destination {
    pub fn new(server: SocketAddr, weight: u32) -> Self {
        Self {
            server,
            weight,
            forwarding: FORWARD_BY_NAT,
        }
    }

    pub fn attribute(&self) -> DefaultNla {
        let (family, address) = family_and_address(self.server.ip());
        nest(
            DESTINATION,
            &[
                (DESTINATION_FAMILY, &family.to_ne_bytes()),
                (DESTINATION_ADDRESS, &address),
                (DESTINATION_PORT, &self.server.port().to_be_bytes()),
                (DESTINATION_FORWARDING, &self.forwarding.to_ne_bytes()),
                (DESTINATION_WEIGHT, &self.weight.to_ne_bytes()),
                (DESTINATION_UPPER_THRESHOLD, &0_u32.to_ne_bytes()),
                (DESTINATION_LOWER_THRESHOLD, &0_u32.to_ne_bytes()),
            ],
        )
    }

    pub fn parse(reply: &[u8]) -> Result<Self> {
        let fields = find(reply, DESTINATION)?;
        let ip = match u16::from_ne_bytes(leading(&fields, DESTINATION_FAMILY)?) {
            AF_INET => IpAddr::from(leading::<4>(&fields, DESTINATION_ADDRESS)?),
            AF_INET6 => IpAddr::from(leading::<16>(&fields, DESTINATION_ADDRESS)?),
            family => bail!("IPVS lists a backend of the unknown address family {family}"),
        };
        Ok(Self {
            server: (ip, u16::from_be_bytes(leading(&fields, DESTINATION_PORT)?)).into(),
            weight: u32::from_ne_bytes(leading(&fields, DESTINATION_WEIGHT)?),
            forwarding: u32::from_ne_bytes(leading(&fields, DESTINATION_FORWARDING)?),
        })
    }
}

/// Addresses of both families take 16 bytes.
fn family_and_address(ip: IpAddr) -> (u16, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (AF_INET, [ip.octets().as_slice(), &[0; 12]].concat()),
        IpAddr::V6(ip) => (AF_INET6, ip.octets().to_vec()),
    }
}

fn nest(kind: u16, fields: &[(u16, &[u8])]) -> DefaultNla {
    let fields: Vec<_> = fields
        .iter()
        .map(|&(kind, value)| DefaultNla::new(kind, value.to_vec()))
        .collect();
    DefaultNla::new(kind | NLA_F_NESTED, encode(&fields.as_slice()))
}

fn find(attributes: &[u8], kind: u16) -> Result<Vec<u8>> {
    for attribute in NlasIterator::new(attributes) {
        let attribute = attribute.context("cannot read IPVS's reply")?;
        if attribute.kind() == kind {
            return Ok(attribute.value().to_vec());
        }
    }
    bail!("IPVS's reply lacks attribute {kind}")
}

fn leading<const N: usize>(attributes: &[u8], kind: u16) -> Result<[u8; N]> {
    let value = find(attributes, kind)?;
    value
        .first_chunk()
        .copied()
        .with_context(|| format!("attribute {kind} of IPVS's reply is too short"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_reads_back_and_a_cut_one_is_an_error() {
        for server in ["192.0.2.7:6443", "[fd00::7]:443"] {
            let destination = Destination::new(server.parse().unwrap(), 1);
            let bytes = encode(&destination.attribute());
            assert_eq!(Destination::parse(&bytes).unwrap(), destination);
            assert!((0..bytes.len()).all(|length| Destination::parse(&bytes[..length]).is_err()));
        }
    }
}
