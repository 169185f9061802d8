//! The rules that let pods' traffic through the node and out of the cluster, and keep strangers from pods.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use ipnet::{IpAdd, IpNet};
use kbundle_protocol::{BRIDGE, Network};

use super::{
    family::Family,
    iptables::{self, Iptables},
    nft,
    repair::Repair,
    tool::Tool,
};

const TABLE: &str = "kbundle-pods";
const MASQUERADE: iptables::Chain = iptables::Chain {
    table: "nat",
    parent: "POSTROUTING",
    name: "KBUNDLE-MASQUERADE",
};
const FORWARD: iptables::Chain = iptables::Chain {
    table: "filter",
    parent: "FORWARD",
    name: "KBUNDLE-FORWARD",
};
const INPUT: iptables::Chain = iptables::Chain {
    table: "filter",
    parent: "INPUT",
    name: "KBUNDLE-INPUT",
};

/// In `mangle`, where no rule of the site's or of kube-proxy's can accept a packet first.
const GUARD: iptables::Chain = iptables::Chain {
    table: "mangle",
    parent: "FORWARD",
    name: "KBUNDLE-PODS",
};

/// One family's share of a [`Network`].
#[derive(Default)]
struct Ranges {
    pods: Vec<IpNet>,
    /// The address of the Service `kubernetes`.
    api: Option<IpAddr>,
    /// All who may open a connection to a pod. `None` is anyone.
    sources: Option<Vec<IpNet>>,
}

impl Ranges {
    fn of(network: &Network, family: Family) -> Self {
        let own = |ranges: &[IpNet]| {
            Vec::from_iter(
                ranges
                    .iter()
                    .filter(|range| Family::of(range.addr()) == family)
                    .map(IpNet::trunc),
            )
        };
        let pods = own(&network.masquerade);
        let listed = network.pod_sources.as_deref().filter(|_| !pods.is_empty());
        let sources = listed.map(|listed| IpNet::aggregate(&[own(listed), pods.clone()].concat()));
        let services = own(&network.virtual_ranges).into_iter().next();
        let api = services.filter(|it| !pods.is_empty() && it.prefix_len() < it.max_prefix_len());
        Self {
            api: api.map(|range| match range.network() {
                IpAddr::V4(ip) => ip.saturating_add(1).into(),
                IpAddr::V6(ip) => ip.saturating_add(1).into(),
            }),
            pods,
            sources: sources.filter(|all| all.iter().all(|range| range.prefix_len() > 0)),
        }
    }
}

pub(super) fn inspect(network: &Network, nft: Option<&Tool>) -> Vec<Result<Vec<Repair>>> {
    let mut parts = Vec::new();
    for family in [Family::V4, Family::V6] {
        let (ranges, none) = (Ranges::of(network, family), Ranges::default());
        let iptables = Iptables::find(family);
        // Where nft does the work, this only clears chains from before nft was installed.
        let for_iptables = if nft.is_some() { &none } else { &ranges };
        parts.extend(nft.map(|nft| with_nft(nft, family, &ranges)));
        parts.push(masquerade_with_iptables(
            iptables.as_ref(),
            family,
            &for_iptables.pods,
        ));
        if let Some(iptables) = &iptables {
            parts.push(guard_with_iptables(iptables, for_iptables));
            let pods = ranges
                .pods
                .iter()
                .flat_map(|range| ["-s", "-d"].map(|side| format!("{side} {range} -j ACCEPT")));
            // A control plane's own pods reach its API server from the bridge.
            let api = ranges
                .api
                .map(|ip| format!("-i {BRIDGE} -m conntrack --ctorigdst {ip} -j ACCEPT"));
            let pods = Vec::from_iter(pods);
            for backend in [iptables]
                .into_iter()
                .chain(&iptables.other_backend("filter"))
            {
                parts.extend([
                    open(backend, FORWARD, &pods),
                    open(backend, INPUT, api.as_slice()),
                ]);
            }
        }
    }
    parts
        .into_iter()
        .map(|part| part.map(Vec::from_iter))
        .collect()
}

/// Destinations that see a pod's own address: other pods, and multicast groups.
fn unmasked(family: Family, ranges: &[IpNet]) -> impl Iterator<Item = String> {
    let multicast = match family {
        Family::V4 => "224.0.0.0/4",
        Family::V6 => "ff00::/8",
    };
    ranges
        .iter()
        .map(IpNet::to_string)
        .chain([multicast.to_owned()])
}

fn with_nft(
    nft: &Tool,
    family: Family,
    Ranges {
        pods: ranges,
        sources,
        ..
    }: &Ranges,
) -> Result<Option<Repair>> {
    let ip = nft::keyword(family);
    let mut table = nft::Table {
        family,
        name: TABLE.to_owned(),
        chains: Vec::new(),
    };
    if !ranges.is_empty() {
        let keep = unmasked(family, ranges).map(|range| format!("{ip} daddr {range} return"));
        let mask = ranges
            .iter()
            .map(|range| format!("{ip} saddr {range} masquerade"));
        table.chains.push(nft::Chain {
            name: "postrouting",
            // After kube-proxy's and the site's source NAT: the first to translate a connection wins.
            hook: "type nat hook postrouting priority 110",
            rules: keep.chain(mask).collect(),
        });
    }
    if let Some(sources) = sources {
        let set = |ranges: &[IpNet]| Vec::from_iter(ranges.iter().map(IpNet::to_string)).join(", ");
        table.chains.push(nft::Chain {
            name: "forward",
            hook: "type filter hook forward priority -10",
            rules: vec![
                "ct state established,related return".to_owned(),
                // A Service or a hostPort.
                "ct status dnat return".to_owned(),
                format!("iifname {BRIDGE} return"),
                format!(
                    "{ip} daddr {{ {} }} {ip} saddr != {{ {} }} drop",
                    set(ranges),
                    set(sources)
                ),
            ],
        });
    }
    if table.holds(nft)? {
        return Ok(None);
    }
    let state = if ranges.is_empty() {
        "no longer wanted"
    } else {
        "missing or changed"
    };
    let nft = nft.clone();
    Ok(Some(Repair::new(
        format!("the nftables table {ip} {TABLE} is {state}"),
        move || table.write(&nft),
    )))
}

fn masquerade_with_iptables(
    iptables: Option<&Iptables>,
    family: Family,
    ranges: &[IpNet],
) -> Result<Option<Repair>> {
    let parent = iptables
        .map(|iptables| iptables.parent_of(MASQUERADE))
        .transpose()?
        .flatten();
    match parent {
        None if ranges.is_empty() => Ok(None),
        None => Ok(Some(Repair::impossible(
            format!("pods' {family} traffic is not masqueraded"),
            anyhow!("this host has neither nft nor a working iptables; install nftables"),
        ))),
        Some(parent) if ranges.is_empty() => parent.repair(&[]),
        Some(parent) => {
            let keep = unmasked(family, ranges).map(|range| format!("-d {range} -j RETURN"));
            let mask = ranges
                .iter()
                .map(|range| format!("-s {range} -j MASQUERADE"));
            parent.repair(&keep.chain(mask).collect::<Vec<_>>())
        }
    }
}

fn guard_with_iptables(iptables: &Iptables, ranges: &Ranges) -> Result<Option<Repair>> {
    let mut rules = Vec::new();
    if let Some(sources) = &ranges.sources {
        rules.push("-m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j RETURN".to_owned());
        rules.push(format!("-i {BRIDGE} -j RETURN"));
        rules.extend(sources.iter().map(|range| format!("-s {range} -j RETURN")));
        rules.extend(
            ranges
                .pods
                .iter()
                .map(|range| format!("-d {range} -j DROP")),
        );
    }
    match iptables.parent_of(GUARD)? {
        Some(parent) => parent.repair(&rules),
        None if rules.is_empty() => Ok(None),
        None => Ok(Some(Repair::impossible(
            "pods are open to anyone on the network".to_owned(),
            anyhow!("this host has neither nft nor iptables' mangle table; install nftables"),
        ))),
    }
}

/// Docker, ufw and some cloud images close iptables' chains, which no other table's accept can overrule.
fn open(iptables: &Iptables, chain: iptables::Chain, rules: &[String]) -> Result<Option<Repair>> {
    match iptables.parent_of(chain)? {
        Some(parent) if parent.drops_by_default() => parent.repair(rules),
        Some(parent) => parent.repair(&[]),
        None => Ok(None),
    }
}
