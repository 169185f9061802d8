//! Whether a host can be a node at all.

use std::collections::BTreeSet;

use kbundle_manifests::{Check, inventory::KubeProxy};
use kbundle_protocol::paths;

use crate::{
    diff::{NodeDiff, change::Change},
    model::{DesiredState, JoinState, Node, RuntimeKind, facts_request, ports},
    problem::Problem,
    render::{cis, extras, selinux},
};

/// kubeadm's own limits for a control plane.
const CPUS: usize = 2;
const MEMORY_MIB: u64 = 1700;

pub fn platform(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    let remedy = format!(
        "add \"{}\" to `platforms` in kbundle.toml and build again",
        node.host.platform
    );
    let missing = Problem::new(
        Check::Platform,
        format!("it is {}, which the bundle lacks", node.host.platform),
        remedy,
    );
    Vec::from_iter((!desired.lock.platforms.contains(&node.host.platform)).then_some(missing))
}

/// A member is asked only before an upgrade, whose own check would come after the drain.
pub fn cgroup_v1(desired: &DesiredState, diff: &NodeDiff) -> Option<Problem> {
    let (node, change) = (diff.node, Change::of(desired, diff));
    let matters = node.join_state != JoinState::Member || change.drains || change.control_plane;
    (matters && !node.facts().kernel.cgroup_v2 && desired.minor().refuses_cgroup_v1()).then(|| {
        Problem::new(
            Check::CgroupV1,
            "it uses cgroup v1, which Kubernetes 1.35 and later reject by default",
            "boot it with systemd.unified_cgroup_hierarchy=1",
        )
    })
}

pub fn check(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    // A member has shown that it works, and must not hold up the others for what has changed since.
    if node.join_state == JoinState::Member {
        return Vec::new();
    }
    let facts = node.facts();
    let mut problems = Vec::new();
    let mut unless = |holds: bool, name, cause: &str, remedy: &str| {
        problems.extend((!holds).then(|| Problem::new(name, cause, remedy)))
    };
    let list = |items: &[&str]| items.join(", ");

    unless(
        facts.systemd,
        Check::Systemd,
        "it does not run systemd",
        "use a distribution that does",
    );
    if node.is_control_plane() {
        let memory = facts.memory_bytes >> 20;
        unless(
            facts.cpus >= CPUS,
            Check::Cpus,
            &format!("it has {} CPU", facts.cpus),
            &format!("give a control plane at least {CPUS}"),
        );
        unless(
            memory >= MEMORY_MIB,
            Check::Memory,
            &format!("it has {memory} MiB of memory"),
            &format!("give a control plane at least {MEMORY_MIB} MiB"),
        );
    }
    let commands = missing_commands(desired, node);
    unless(
        commands.is_empty(),
        Check::Commands,
        &format!("it lacks {}", list(&commands)),
        "install that from the distribution's media, or name its package under [packages] in kbundle.toml",
    );
    let features = missing_features(desired, node);
    let remedy = "install the kernel's modules package (kernel-modules-extra on RHEL 10) or name it under [packages], or enable the controller on the kernel's command line";
    unless(
        features.is_empty(),
        Check::Kernel,
        &format!("its kernel lacks {}", list(&features)),
        remedy,
    );
    if node.join_state == JoinState::Fresh {
        let taken: Vec<_> = ports(desired, node)
            .intersection(&node.taken_ports())
            .map(u16::to_string)
            .collect();
        unless(
            taken.is_empty(),
            Check::Ports,
            &format!("something listens on port {}", taken.join(", ")),
            "stop it: `ss -ltnp` names it",
        );
    }
    unless(
        !facts.kernel.selinux_enforcing || facts.commands.contains("restorecon"),
        Check::Selinux,
        "SELinux is enforcing, and there is no restorecon to label kbundle's files with",
        "install policycoreutils",
    );
    unless(
        !facts.kernel.selinux_enforcing
            || node.runtime.kind != RuntimeKind::Bundled
            || selinux::knows_containers(desired, node),
        Check::Selinux,
        "SELinux is enforcing, but its policy has no types for containers, so it would not confine pods",
        "install container-selinux, or name it under [packages] in kbundle.toml",
    );
    problems
}

fn ports(desired: &DesiredState, node: &Node) -> BTreeSet<u16> {
    let mut ports = BTreeSet::from(ports::KUBELET);
    if desired.settings.record.kube_proxy != KubeProxy::None {
        ports.extend(ports::KUBE_PROXY);
    }
    if node.is_control_plane() {
        ports.extend(ports::CONTROL_PLANE);
    }
    ports
}

fn missing_commands(desired: &DesiredState, node: &Node) -> Vec<&'static str> {
    let (facts, minor) = (node.facts(), desired.minor());
    let has = |command: &str| {
        facts.commands.contains(command) || extras::brings_command(desired, node, command)
    };
    let keeps_vip_in_nftables =
        desired.settings.record.vip.is_some() && !node.is_control_plane() && !facts.kernel.ipvs;
    let masquerades = desired.settings.has_default_network() && !has("nft");
    let needed = [
        ("mount", true),
        ("conntrack", minor.requires("conntrack")),
        ("ip", minor.requires("ip")),
        ("nsenter", minor.requires("nsenter")),
        ("iptables", minor.requires("iptables") || masquerades),
        (
            "ip6tables",
            masquerades && desired.settings.families().contains(&true),
        ),
        ("losetup", minor.requires("losetup")),
        ("cp", minor.requires("cp")),
        ("nft", keeps_vip_in_nftables),
        ("swapoff", facts.kernel.swap && !facts.kernel.shared),
        ("useradd", cis::is_on(desired) && node.is_control_plane()),
    ];
    needed
        .into_iter()
        .filter(|&(command, needed)| needed && !has(command))
        .map(|(command, _)| command)
        .collect()
}

fn missing_features(desired: &DesiredState, node: &Node) -> Vec<&'static str> {
    let kernel = &node.facts().kernel;
    let controllers = [
        ("cpu", "the cpu controller"),
        ("cpuset", "the cpuset controller"),
        ("memory", "the memory controller"),
        ("pids", "the pids controller"),
    ];
    let controllers = controllers
        .into_iter()
        .filter(|(name, _)| !kernel.cgroup_controllers.contains(*name))
        .map(|(_, text)| text);
    let modules = [
        (
            "overlay",
            node.runtime
                .snapshotter
                .as_deref()
                .is_none_or(|name| name == "overlayfs"),
        ),
        ("nf_conntrack", true),
        ("br_netfilter", desired.settings.has_default_network()),
    ];
    let uses_iptables =
        [KubeProxy::Iptables, KubeProxy::Ipvs].contains(&desired.settings.record.kube_proxy);
    let modules = modules
        .into_iter()
        .chain(facts_request::IPTABLES_MODULES.map(|module| (module, uses_iptables)))
        .filter(|&(module, needed)| needed && !extras::has_module(desired, node, module))
        .map(|(module, _)| module);
    let ipvs = (desired.settings.record.kube_proxy == KubeProxy::Ipvs && !kernel.ipvs)
        .then_some("IPVS, which kube-proxy is set to use");
    controllers.chain(modules).chain(ipvs).collect()
}

/// The bundle's files whose paths kbundle writes too. Each would undo the other, run after run.
pub fn contested_files(desired: &DesiredState, diff: &NodeDiff) -> Vec<Problem> {
    let parts = diff
        .parts
        .iter()
        .flat_map(|part| &part.files)
        .map(|file| &*file.path);
    let has_key = diff.node.is_control_plane() && desired.settings.has_encryption_key();
    let key = has_key.then_some(paths::ENCRYPTION_CONFIG.as_ref());
    let own = Vec::from_iter(parts.chain(key));
    let files = diff
        .artifacts
        .extras
        .files
        .iter()
        .filter(|file| own.contains(&&*file.path));
    let problem = |file: &kbundle_protocol::StoredFile| {
        let cause = format!(
            "the bundle has a file for {}, which kbundle writes itself",
            file.path.display()
        );
        Problem::new(
            Check::Files,
            cause,
            "give it another `to` in kbundle.toml, and build again",
        )
    };
    files.map(problem).collect()
}
