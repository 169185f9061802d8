//! Looks at a host before the first installation, for its baseline.

use std::{fs, path::Path};

use anyhow::Result;

use crate::{
    host::systemd,
    reconcile::sysctl_path,
    reset::{mounts, node, rules},
    state::baseline::Baseline,
    trees::tree,
};

/// Set by kbundle, its keeper, the kubelet or kube-proxy.
const SYSCTLS: [&str; 23] = [
    "kernel.keys.root_maxbytes",
    "kernel.keys.root_maxkeys",
    "kernel.panic",
    "kernel.panic_on_oops",
    "net.bridge.bridge-nf-call-ip6tables",
    "net.bridge.bridge-nf-call-iptables",
    "net.ipv4.conf.all.arp_announce",
    "net.ipv4.conf.all.arp_ignore",
    "net.ipv4.conf.all.route_localnet",
    "net.ipv4.ip_forward",
    "net.ipv4.vs.conn_reuse_mode",
    "net.ipv4.vs.conntrack",
    "net.ipv4.vs.expire_nodest_conn",
    "net.ipv4.vs.expire_quiescent_template",
    "net.ipv4.vs.sloppy_tcp",
    "net.ipv6.conf.all.forwarding",
    "net.ipv6.conf.default.forwarding",
    "net.netfilter.nf_conntrack_max",
    "net.netfilter.nf_conntrack_tcp_timeout_close_wait",
    "net.netfilter.nf_conntrack_tcp_timeout_established",
    "net.netfilter.nf_conntrack_udp_timeout",
    "vm.overcommit_memory",
    "vm.panic_on_oom",
];

pub fn take() -> Result<Baseline> {
    let value = |key: &str| {
        Some((
            key.to_owned(),
            fs::read_to_string(sysctl_path(key)).ok()?.trim().to_owned(),
        ))
    };
    let units = ["containerd.service", "kubelet.service"];
    let enabled = units
        .iter()
        .zip(systemd::states(&units)?)
        .filter(|(_, state)| state.enabled);
    Ok(Baseline {
        was_node: node::is_in_a_cluster(),
        had_bridge: Path::new("/sys/class/net")
            .join(kbundle_protocol::BRIDGE)
            .exists(),
        sysctls: tree(SYSCTLS.into_iter().filter_map(value)),
        swap: mounts::active_swap(),
        enabled_units: enabled.map(|(&unit, _)| unit.to_owned()).collect(),
        // Where nft does not work, it removes no table either.
        nft_tables: rules::nft_tables().unwrap_or_default(),
        ..Baseline::default()
    })
}
