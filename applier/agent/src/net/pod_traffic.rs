//! The rules that let pods' traffic through the node and out of the cluster.

use anyhow::{Result, anyhow};
use ipnet::IpNet;

use super::iptables::{self, Iptables};
use super::tool::Tool;
use super::{Family, Repair, nft};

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

pub(super) fn inspect(pod_ranges: &[IpNet], nft: Option<&Tool>) -> Vec<Result<Vec<Repair>>> {
    let mut parts = Vec::new();
    for family in [Family::V4, Family::V6] {
        let ranges: Vec<_> = pod_ranges
            .iter()
            .filter(|range| Family::of(range.addr()) == family)
            .map(IpNet::trunc)
            .collect();
        let iptables = Iptables::find(family);
        // Where nft does the work, this only clears a chain from before nft was installed.
        let iptables_ranges = if nft.is_some() {
            &[]
        } else {
            ranges.as_slice()
        };
        parts.extend(nft.map(|nft| masquerade_with_nft(nft, family, &ranges)));
        parts.push(masquerade_with_iptables(
            iptables.as_ref(),
            family,
            iptables_ranges,
        ));
        parts.extend(iptables.map(|iptables| forward(&iptables, &ranges)));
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

fn masquerade_with_nft(nft: &Tool, family: Family, ranges: &[IpNet]) -> Result<Option<Repair>> {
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

/// Docker and ufw set FORWARD's policy to DROP, which no other table's accept can overrule.
fn forward(iptables: &Iptables, ranges: &[IpNet]) -> Result<Option<Repair>> {
    let Some(parent) = iptables.parent_of(FORWARD)? else {
        return Ok(None);
    };
    let ranges = if parent.drops_by_default() {
        ranges
    } else {
        &[]
    };
    let rules: Vec<_> = ranges
        .iter()
        .flat_map(|range| {
            [
                format!("-s {range} -j ACCEPT"),
                format!("-d {range} -j ACCEPT"),
            ]
        })
        .collect();
    parent.repair(&rules)
}
