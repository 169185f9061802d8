//! Takes back what a node put into the kernel.

use std::{fs, ops::RangeInclusive, path::Path};

use anyhow::{Context, Result};
use kbundle_protocol::{BRIDGE, Network, SystemSettings, paths};
use netlink_packet_core::DefaultNla;
use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::io::Errno;

use super::rules;
use crate::{
    host::{command, files, hosts_file},
    net::{
        self,
        netlink::{Netlink, encode},
    },
    reconcile::sysctl_path,
    state::baseline::Baseline,
    vip,
};

/// Holds every Service's address when kube-proxy uses IPVS.
const SERVICE_INTERFACE: &str = "kube-ipvs0";
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

/// Tries everything, and returns how each went.
pub fn restore(baseline: &Baseline) -> Vec<Result<()>> {
    let mut results = vec![
        remove_virtual_servers(),
        remove_interface(SERVICE_INTERFACE),
    ];
    if baseline.was_node || !baseline.had_bridge {
        results.push(remove_interface(BRIDGE));
    }
    results.extend([net::ensure(&Network::default()), hosts_file::ensure(None)]);
    results.extend(rules::remove(baseline));
    for (key, value) in &baseline.sysctls {
        let path = sysctl_path(key);
        if fs::read_to_string(&path).is_ok_and(|found| found.trim() != value) {
            results.push(
                fs::write(path, value).with_context(|| format!("setting {key} back to {value}")),
            );
        }
    }
    let active = super::mounts::active_swap();
    for device in baseline
        .swap
        .iter()
        .filter(|device| !active.contains(device) && device.exists())
    {
        results.push(command::run("swapon", &[&device.to_string_lossy()]).map(drop));
    }
    results
}

/// The VIP and kube-proxy's. A site's own balancer keeps its servers.
fn remove_virtual_servers() -> Result<()> {
    let system: SystemSettings =
        files::read_unless_damaged(Path::new(paths::SYSTEM_SETTINGS))?.unwrap_or_default();
    let mut services = net::addresses()?;
    services.retain(|own| own.interface == SERVICE_INTERFACE);
    vip::remove_virtual_servers(|server| {
        system
            .network
            .virtual_ranges
            .iter()
            .any(|range| range.contains(&server.ip()))
            || services.iter().any(|own| own.address.addr() == server.ip())
            || (!services.is_empty() && NODE_PORTS.contains(&server.port()))
    })
}

fn remove_interface(name: &str) -> Result<()> {
    const RTM_DELLINK: u16 = 17;
    const IFLA_IFNAME: u16 = 3;
    // A header without an index, so that the name counts.
    let message = [
        vec![0; 16],
        encode(&DefaultNla::new(
            IFLA_IFNAME,
            format!("{name}\0").into_bytes(),
        )),
    ]
    .concat();
    match Netlink::open(NETLINK_ROUTE)?.request(RTM_DELLINK, 0, &message) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::NODEV) => {
            Err(error).with_context(|| format!("removing the interface {name}"))
        }
        _ => Ok(()),
    }
}
