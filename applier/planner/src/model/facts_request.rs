//! What hosts are asked when a run connects.

use kbundle_manifests::inventory::{Host, Inventory};
use kbundle_protocol::{Gather, paths};

use super::data_dirs;
use crate::render::guards;

/// The commands that kbundle or kubeadm may need on a host.
pub const COMMANDS: [&str; 12] = [
    "conntrack",
    "cp",
    "ip",
    "ip6tables",
    "iptables",
    "losetup",
    "mount",
    "nft",
    "nsenter",
    "restorecon",
    "swapoff",
    "useradd",
];

/// The modules that kbundle loads where the kernel has them.
pub const MODULES: [&str; 7] = [
    "overlay",
    "br_netfilter",
    "nf_conntrack",
    "ip_vs",
    "ip_vs_rr",
    "ip_vs_wrr",
    "ip_vs_sh",
];

/// Those that kube-proxy's iptables rules load, and that small cloud images lack.
pub const IPTABLES_MODULES: [&str; 3] = ["nft_compat", "xt_comment", "xt_conntrack"];

/// What a host must say about itself for the checks and the plan.
pub fn facts_request(host: &Host, inventory: &Inventory) -> Gather {
    let texts = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    Gather {
        commands: texts(&COMMANDS),
        units: texts(&[
            guards::FIREWALLD,
            guards::FAPOLICYD,
            "containerd.service",
            "kubelet.service",
            "ufw.service",
            "NetworkManager.service",
        ]),
        modules: texts(&[&MODULES[..], &IPTABLES_MODULES].concat()),
        directories: vec![
            paths::PROGRAMS.into(),
            data_dirs::store_directory(host),
            data_dirs::containerd_directory(host),
            data_dirs::kubelet_directory(host),
            data_dirs::etcd_directory(&inventory.cluster),
            "/etc".into(),
            paths::COMMANDS.into(),
        ],
    }
}
