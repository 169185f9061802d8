//! What the kernel offers, and what this host may do with it.

use std::{collections::BTreeSet, fs::File, io::Write, path::Path};

use kbundle_protocol::Kernel;
use rustix::thread::{CapabilitySet, capabilities};

use super::reading::text;
use crate::{
    host::{command, files, process::Process},
    trees::tree,
    vip,
};

pub fn describe(modules: Vec<String>) -> Kernel {
    let shared = Path::new("/run/systemd/container").exists();
    let unified = Path::new("/sys/fs/cgroup/cgroup.controllers");
    let conntrack = Path::new("/proc/sys/net/netfilter/nf_conntrack_max");
    // In a user namespace, capabilities do not reach the OOM killer.
    let real_root = text("/proc/self/uid_map")
        .split_whitespace()
        .eq(["0", "0", "4294967295"]);
    let capable =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE));
    Kernel {
        shared,
        cgroup_v2: unified.exists(),
        cgroup_controllers: match unified.exists() {
            true => tree(text(unified).split_whitespace().map(str::to_owned)),
            false => v1_controllers(),
        },
        modules: available(modules),
        hears_routers: hears_routers(),
        ipvs: vip::kernel_has_ipvs(),
        swap: swap_is_on(),
        selinux: files::has_selinux(),
        selinux_enforcing: text("/sys/fs/selinux/enforce").trim() == "1",
        selinux_knows_containers: ["container_t", "spc_t"].into_iter().all(selinux_knows),
        may_size_conntrack: match conntrack.exists() {
            true => File::options().write(true).open(conntrack).is_ok(),
            false => !shared,
        },
        may_lower_oom_score: capable && (real_root || !Path::new("/proc/self/uid_map").exists()),
    }
}

pub fn swap_is_on() -> bool {
    text("/proc/swaps").lines().count() > 1
}

/// The kernel refuses a context that its policy lacks.
fn selinux_knows(process_type: &str) -> bool {
    let context = format!("system_u:system_r:{process_type}:s0");
    let check = File::options().write(true).open("/sys/fs/selinux/context");
    check
        .and_then(|mut it| it.write_all(context.as_bytes()))
        .is_ok()
}

fn v1_controllers() -> BTreeSet<String> {
    let groups = Process::own().cgroups();
    tree(groups.into_iter().flat_map(|it| it.controllers))
}

fn hears_routers() -> BTreeSet<String> {
    let hears = |interface: &std::path::PathBuf| {
        let setting = |name| text(interface.join(name));
        matches!(
            (setting("accept_ra").trim(), setting("forwarding").trim()),
            ("2", _) | ("1", "0")
        )
    };
    let interfaces = files::entries(Path::new("/proc/sys/net/ipv6/conf"))
        .into_iter()
        .filter(hears);
    let names = interfaces.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
    tree(names.filter(|name| name != "lo"))
}

/// Hardening guides forbid a module by having `true` or `false` install it.
fn may_load(module: &str) -> bool {
    let forbids = |step: &str| {
        step.starts_with("install ")
            && ["true", "false"]
                .iter()
                .any(|end| step.trim_end().ends_with(end))
    };
    command::run("modprobe", &["--dry-run", "--verbose", module])
        .is_ok_and(|steps| !steps.lines().any(forbids))
}

fn available(modules: Vec<String>) -> BTreeSet<String> {
    let installed =
        Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
    let listed = text(installed.join("modules.builtin")) + &text(installed.join("modules.dep"));
    // A kernel without a list of its built-in modules still shows what they provide.
    let in_use = |module: &str| match module {
        "overlay" => text("/proc/filesystems").contains("\toverlay\n"),
        "br_netfilter" => Path::new("/proc/sys/net/bridge").exists(),
        "nf_conntrack" => Path::new("/proc/sys/net/netfilter/nf_conntrack_max").exists(),
        // These leave no trace until a rule uses them.
        "nft_compat" | "xt_comment" | "xt_conntrack" if listed.is_empty() => true,
        _ => Path::new("/sys/module").join(module).exists(),
    };
    tree(modules.into_iter().filter(|module| {
        in_use(module) || (listed.contains(&format!("/{module}.ko")) && may_load(module))
    }))
}
