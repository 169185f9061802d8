//! The VIP as destination NAT for the host's own connections.

use std::net::SocketAddr;

use anyhow::Result;

use super::health::{Backend, BackendState};
use crate::net::{
    Family,
    nft::{Chain, Table, keyword},
    tool::Tool,
};

/// Says whether the kernel had to change.
pub fn program(nft: &Tool, vip: SocketAddr, backends: &[Backend]) -> Result<bool> {
    let table = table(vip, vec![balance(vip, backends), reset(vip, backends)]);
    let differs = !table.holds(nft)?;
    if differs {
        table.write(nft)?;
    }
    Ok(differs)
}

/// The backends that get new connections.
pub fn serving(nft: &Tool, vip: SocketAddr) -> Result<Vec<SocketAddr>> {
    let (family, name) = (keyword(Family::of(vip.ip())), table(vip, Vec::new()).name);
    if !nft
        .run(&["list", "tables"], "")?
        .lines()
        .any(|line| line.ends_with(&name))
    {
        return Ok(Vec::new());
    }
    let rules = nft.run(&["list", "table", family, &name], "")?;
    let target = |rule: &str| {
        rule.split_once(" dnat to ")?
            .1
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    Ok(rules.lines().filter_map(target).collect())
}

pub fn remove(nft: &Tool, vip: SocketAddr) -> Result<()> {
    table(vip, Vec::new()).write(nft)
}

fn table(vip: SocketAddr, chains: Vec<Chain>) -> Table {
    let name = format!("kbundle-vip-{}-{}", vip.ip(), vip.port()).replace(['.', ':'], "_");
    Table {
        family: Family::of(vip.ip()),
        name,
        chains,
    }
}

fn addressed_to(server: SocketAddr) -> String {
    format!(
        "{} daddr {} tcp dport {}",
        keyword(Family::of(server.ip())),
        server.ip(),
        server.port()
    )
}

/// Round robin: of n backends the first takes every nth connection, and the rest share what is left.
fn balance(vip: SocketAddr, backends: &[Backend]) -> Chain {
    let serving: Vec<_> = backends
        .iter()
        .filter(|backend| backend.standing == BackendState::Serving)
        .collect();
    let rules = serving.iter().enumerate().map(|(position, backend)| {
        let turn = match serving.len() - position {
            1 => String::new(),
            left => format!(" numgen inc mod {left} == 0"),
        };
        format!("{}{turn} dnat to {}", addressed_to(vip), backend.server)
    });
    // Ahead of kube-proxy, since the VIP may lie in the Service range.
    Chain {
        name: "balance",
        hook: "type nat hook output priority -120",
        rules: rules.collect(),
    }
}

/// Resets connections through the VIP that lead anywhere else than a kept backend: to a dropped
/// one, a forgotten one, or nowhere because they began while the table was flushed.
fn reset(vip: SocketAddr, backends: &[Backend]) -> Chain {
    let kept = backends
        .iter()
        .filter(|backend| backend.standing != BackendState::Dropped);
    let mut rules: Vec<_> = kept
        .map(|backend| format!("{} accept", addressed_to(backend.server)))
        .collect();
    rules.push(format!(
        "meta l4proto tcp ct direction original ct original {} daddr {} ct original proto-dst {} reject with tcp reset",
        keyword(Family::of(vip.ip())),
        vip.ip(),
        vip.port()
    ));
    Chain {
        name: "end-connections",
        hook: "type filter hook output priority 0",
        rules,
    }
}
