//! A proxy in containerd's environment, which its network plugins inherit.

use std::net::IpAddr;

use ipnet::IpNet;

use super::problem;
use crate::{
    model::{DesiredState, Node, RuntimeKind},
    problem::Problem,
    render::registry,
};

pub fn check(desired: &DesiredState, node: &Node) -> Option<Problem> {
    let left = &node.facts().leftovers;
    let drop_ins = || {
        let all = left.drop_ins.iter();
        all.filter(|it| it.path.with_file_name("").ends_with("containerd.service.d"))
    };
    let place = match drop_ins().find(|it| it.sets_proxy) {
        Some(drop_in) => drop_in.path.display().to_string(),
        None => left
            .default_proxy
            .as_ref()
            .map(|_| "systemd's DefaultEnvironment".to_owned())?,
    };
    let listed = drop_ins().filter_map(|it| it.no_proxy.as_ref()).next_back();
    let no_proxy = listed
        .or(left.default_proxy.as_ref())
        .map_or("", String::as_str);

    let mut direct =
        Vec::from_iter(registry::of(desired, node).map(|it| it.address.endpoint.host.to_string()));
    if desired.has_network_addon() {
        direct.extend(desired.settings.service_cidrs.iter().map(IpNet::to_string));
    }
    direct.retain(|host| !is_exempt(no_proxy, host));
    (node.runtime.kind != RuntimeKind::Named && !direct.is_empty()).then(|| {
        let direct = direct.join(",");
        problem(
            format!("{place} would have containerd and its plugins ask a proxy for {direct}"),
            format!("add {direct} to NO_PROXY there, or take the proxy out"),
        )
    })
}

/// As Go reads `NO_PROXY`. `host` is a name, an address or a range.
fn is_exempt(no_proxy: &str, host: &str) -> bool {
    let range = |text: &str| {
        text.parse()
            .ok()
            .or(text.parse::<IpAddr>().ok().map(IpNet::from))
    };
    no_proxy
        .split(',')
        .map(str::trim)
        .any(|entry| match range(entry).zip(range(host)) {
            // Of the Services, plugins only use the first.
            Some((entry, host)) => {
                entry.contains(&host) || host.hosts().next().is_some_and(|it| entry.contains(&it))
            }
            None => {
                let domain = entry
                    .split(':')
                    .next()
                    .unwrap_or_default()
                    .trim_start_matches(['*', '.']);
                entry == "*" || host == domain || host.ends_with(&format!(".{domain}"))
            }
        })
}
