//! Routes in the main table, marked with their owner so that no others are touched.

use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, Parseable};
use netlink_packet_route::{
    AddressFamily,
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteScope, RouteType,
    },
};
use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::io::Errno;

use super::{
    family::Family,
    interfaces,
    netlink::{Netlink, encode},
    repair::Repair,
};
use crate::trees::tree;

const RTM_NEWROUTE: u16 = 24;
const RTM_DELROUTE: u16 = 25;
const RTM_GETROUTE: u16 = 26;

#[derive(Debug, Clone, Copy)]
pub struct Owner {
    /// A route protocol number that no routing daemon has registered.
    protocol: u8,
    /// Above what DHCP clients and NetworkManager use, so that the site's own routes win.
    metric: u32,
    /// Whether a route of this owner that was not asked for is stale.
    sole: bool,
}

impl Owner {
    pub const NETWORK: Self = Self {
        protocol: 107,
        metric: 50_000,
        sole: true,
    };
    /// Each VIP has its own keeper.
    pub const KEEPER: Self = Self {
        protocol: 108,
        metric: 50_001,
        sole: false,
    };
}

/// A wanted route: on-link, or through another node.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub range: IpNet,
    pub via: Option<IpAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    range: IpNet,
    via: Option<IpAddr>,
    interface: Option<u32>,
    source: Option<IpAddr>,
    metric: u32,
}

/// What it takes for `owner`'s routes to be the requested ones. Removals come first.
pub fn repairs(owner: Owner, node_ips: &[IpAddr], requests: &[Request]) -> Result<Vec<Repair>> {
    let addresses = interfaces::by_index()?;
    let mut wanted = BTreeSet::new();
    let mut impossible = Vec::new();
    for request in requests {
        match resolve(owner, request, node_ips, &addresses) {
            Ok(route) => {
                wanted.insert(route);
            }
            Err(reason) => impossible.push(Repair::impossible(
                format!("the route to {} cannot be made", request.range),
                reason,
            )),
        }
    }

    let present = owned_by(owner)?;
    let stale = present
        .difference(&wanted)
        .filter(|route| owner.sole || requests.iter().any(|request| request.range == route.range))
        .map(|&route| {
            Repair::new(
                format!("the route to {route} is no longer wanted"),
                move || delete(owner, route),
            )
        });
    let missing = wanted.difference(&present).map(|&route| {
        Repair::new(format!("the route to {route} is missing"), move || {
            add(owner, route)
        })
    });
    Ok(stale.chain(missing).chain(impossible).collect())
}

/// Removes `owner`'s routes to `range`.
pub fn remove(owner: Owner, range: IpNet) -> Result<()> {
    owned_by(owner)?
        .into_iter()
        .filter(|route| route.range == range)
        .try_for_each(|route| delete(owner, route))
}

fn resolve(
    owner: Owner,
    request: &Request,
    node_ips: &[IpAddr],
    addresses: &[(u32, IpNet)],
) -> Result<Route> {
    let family = Family::of(request.range.addr());
    if let Some(via) = request.via {
        ensure!(
            Family::of(via) == family,
            "its gateway {via} is not an {family} address; give that node one"
        );
    }
    let source = *node_ips
        .iter()
        .find(|&&ip| Family::of(ip) == family)
        .with_context(|| format!("this node has no {family} node IP; give it one"))?;
    let (interface, _) = addresses.iter().find(|(_, address)| address.addr() == source).with_context(|| {
        format!("no interface has the node IP {source}; bring its interface up, or correct the address")
    })?;
    // A node with several cards may share a network with its peer only on another of them.
    let toward = |via| {
        let mut shared = addresses
            .iter()
            .filter(move |(_, address)| address.contains(&via));
        shared
            .clone()
            .find(|(index, _)| index == interface)
            .or_else(|| shared.next())
    };
    let interface = request
        .via
        .and_then(toward)
        .map_or(interface, |(index, _)| index);
    Ok(Route {
        range: request.range.trunc(),
        via: request.via,
        interface: Some(*interface),
        source: Some(source),
        metric: owner.metric,
    })
}

fn add(owner: Owner, route: Route) -> Result<()> {
    let Err(error) = send(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_EXCL, owner, route) else {
        return Ok(());
    };
    let advice = match (Errno::from_io_error(&error), route.via) {
        // The service and an `apply` may both be adding it.
        (Some(Errno::EXIST), _) if owned_by(owner)?.contains(&route) => return Ok(()),
        (Some(Errno::EXIST), _) => format!(
            "another route to it has metric {}; remove that one",
            route.metric
        ),
        (Some(Errno::NETUNREACH | Errno::HOSTUNREACH), Some(via)) => format!(
            "{via} is not on this node's network segment; put the nodes on one segment, or bundle a network add-on"
        ),
        (Some(Errno::NETDOWN), _) => "the node IP's interface is down; bring it up".to_owned(),
        (Some(Errno::PERM), _) => "changing routes needs root".to_owned(),
        _ => "the kernel refuses it".to_owned(),
    };
    Err(anyhow!(error).context(advice))
}

fn delete(owner: Owner, route: Route) -> Result<()> {
    match send(RTM_DELROUTE, 0, owner, route) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::SRCH) => {
            Err(error).with_context(|| format!("cannot remove the route to {route}"))
        }
        _ => Ok(()),
    }
}

fn send(kind: u16, flags: u16, owner: Owner, route: Route) -> std::io::Result<()> {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: match route.range {
            IpNet::V4(_) => AddressFamily::Inet,
            IpNet::V6(_) => AddressFamily::Inet6,
        },
        destination_prefix_length: route.range.prefix_len(),
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: owner.protocol.into(),
        scope: match (kind, route.via) {
            // In a removal this matches any scope.
            (RTM_DELROUTE, _) => RouteScope::NoWhere,
            (_, Some(_)) => RouteScope::Universe,
            (_, None) => RouteScope::Link,
        },
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    let attributes = [
        Some(RouteAttribute::Destination(route.range.addr().into())),
        Some(RouteAttribute::Priority(route.metric)),
        route.via.map(|via| RouteAttribute::Gateway(via.into())),
        route.interface.map(RouteAttribute::Oif),
        route
            .source
            .map(|source| RouteAttribute::PrefSource(source.into())),
    ];
    message.attributes.extend(attributes.into_iter().flatten());
    Netlink::open(NETLINK_ROUTE)?.request(kind, flags, &encode(&message))?;
    Ok(())
}

fn owned_by(owner: Owner) -> Result<BTreeSet<Route>> {
    let routes = main_table()?.into_iter();
    Ok(tree(
        routes
            .filter(|(header, _)| u8::from(header.protocol) == owner.protocol)
            .map(|(_, route)| route),
    ))
}

/// The destinations of the routes that neither kbundle nor an interface's address has made, and those of them that lead nowhere.
pub fn foreign() -> Result<(Vec<IpNet>, Vec<IpNet>)> {
    const KERNEL: u8 = 2;
    let own = [KERNEL, Owner::NETWORK.protocol, Owner::KEEPER.protocol];
    let (mut all, mut dead_ends) = (Vec::new(), Vec::new());
    for (header, route) in main_table()? {
        if !own.contains(&header.protocol.into()) {
            all.push(route.range);
            dead_ends.extend((header.kind != RouteType::Unicast).then_some(route.range));
        }
    }
    Ok((all, dead_ends))
}

fn main_table() -> Result<Vec<(RouteHeader, Route)>> {
    let replies = Netlink::open(NETLINK_ROUTE)
        .and_then(|netlink| netlink.dump(RTM_GETROUTE, &encode(&RouteMessage::default())))
        .context("cannot list the host's routes")?;
    let mut routes = Vec::new();
    for reply in replies {
        let message =
            RouteMessage::parse(reply.as_slice()).context("cannot read a route from the kernel")?;
        let header = &message.header;
        if header.table == RouteHeader::RT_TABLE_MAIN
            && !header.flags.contains(RouteFlags::Cloned)
            && let Some(route) = Route::from_message(&message)
        {
            routes.push((message.header, route));
        }
    }
    Ok(routes)
}

impl Route {
    /// `None` for other families than IPv4 and IPv6.
    fn from_message(message: &RouteMessage) -> Option<Self> {
        let ip = |address: &RouteAddress| match *address {
            RouteAddress::Inet(ip) => Some(IpAddr::from(ip)),
            RouteAddress::Inet6(ip) => Some(IpAddr::from(ip)),
            _ => None,
        };
        let mut destination: IpAddr = match message.header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let (mut via, mut interface, mut source, mut metric) = (None, None, None, 0);
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Gateway(address) => via = ip(address),
                RouteAttribute::PrefSource(address) => source = ip(address),
                RouteAttribute::Oif(index) => interface = Some(*index),
                RouteAttribute::Priority(priority) => metric = *priority,
                _ => {}
            }
        }
        let range = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
        Some(Self {
            range,
            via,
            interface,
            source,
            metric,
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.via {
            Some(via) => write!(formatter, "{} via {via}", self.range),
            None => write!(formatter, "{}", self.range),
        }
    }
}
