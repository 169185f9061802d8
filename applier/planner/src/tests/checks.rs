//! What is refused.

use super::*;

#[test]
fn hosts_that_cannot_serve_are_all_named() {
    let mut world = World::new(HOSTS);
    assert_eq!(world.blockers(), [""; 0]);
    world.hosts[0].facts.memory_bytes = 1 << 30;
    world.hosts[1].clock = (-400.2, -400.0);
    world.hosts[1].facts.kernel.selinux_enforcing = true;
    world.hosts[1].facts.kernel.selinux_knows_containers = true;
    world.hosts[1].facts.commands.remove("restorecon");
    world.hosts[2].platform = Platform::Arm64;
    world.hosts[2].facts.kernel.modules.remove("br_netfilter");
    let expected = [
        "cp1: memory: it has 1024 MiB of memory",
        "cp2: selinux: SELinux is enforcing, and there is no restorecon to label kbundle's files with",
        "w1: platform: it is linux/arm64, which the bundle lacks",
        "w1: kernel: its kernel lacks br_netfilter",
        "cp2: clock: its clock is 400 seconds behind cp1's",
    ];
    assert_eq!(world.blockers(), expected);

    world.hosts[1].config.skip_checks = [Check::Clock, Check::Selinux, Check::Memory].into();
    assert_eq!(world.blockers(), [expected[0], expected[2], expected[3]]);
}

#[test]
fn a_restores_copies_and_sudos_log_of_them_need_room() {
    let mut world = World::new(HOSTS);
    let short = |world: &World, gigabytes: u64| {
        let mut desired = world.desired();
        desired.restored_bytes = Some(gigabytes << 30);
        let problems = crate::checks::run(&desired, &blank(&desired), Vec::new(), true);
        Vec::from_iter(
            problems
                .iter()
                .map(|it| format!("{}: {}", it.hosts.join(" "), it.name)),
        )
    };
    // Of 1024 GB, the kubelet keeps 154. The first control plane gets the snapshot, and makes etcd's data of it.
    assert_eq!(short(&world, 400), [""; 0]);
    assert_eq!(short(&world, 450), ["cp1: disk"]);
    world.hosts[0].facts.input_log = Some(roomy("/var/log/sudo-io".into()));
    assert_eq!(short(&world, 400), ["cp1: disk"]);
}

#[test]
fn an_upgrades_snapshot_and_kubeadms_copy_need_room() {
    let is_short = |gigabytes: u64, upgrading: bool| {
        let mut world = World::new(HOSTS);
        let facts = &mut world.hosts[0].facts;
        facts.etcd = Some(EtcdData {
            directory: None,
            database_bytes: Some(gigabytes << 30),
            total_bytes: gigabytes << 30,
        });
        let unfinished = upgrading.then_some(Unfinished::ControlPlane);
        facts.receipt.unfinished.extend(unfinished);
        let mut desired = world.desired();
        desired.nodes[0].join_state = JoinState::Member;
        let problems = crate::checks::run(&desired, &blank(&desired), Vec::new(), true);
        problems.iter().any(|it| it.name.to_string() == "disk")
    };
    // Of 1024 GB, the kubelet keeps 154.
    assert!(!is_short(450, false));
    assert!(!is_short(400, true));
    assert!(is_short(450, true));
}

#[test]
fn cgroup_v1_is_refused_from_1_35_and_a_waiver_reaches_the_kubelet() {
    let mut world = World::new(HOSTS);
    world.lock.kubernetes = "1.35.0".parse().unwrap();
    assert!(world.blockers()[0].starts_with("cp1: cgroup-v1"));
    assert!(
        world
            .file(0, "/etc/kbundle/kubelet.conf.d/50-kbundle.conf")
            .unwrap()
            .contains(r#""failCgroupV1": false"#)
    );
}

#[test]
fn a_member_on_cgroup_v1_is_refused_before_its_upgrade_to_1_35() {
    let is_refused = |upgrading: bool| {
        let mut world = World::new(HOSTS);
        world.lock.kubernetes = "1.35.0".parse().unwrap();
        world.hosts[2]
            .facts
            .receipt
            .unfinished
            .extend(upgrading.then_some(Unfinished::Programs));
        let mut desired = world.desired();
        desired.nodes[2].join_state = JoinState::Member;
        let problems = crate::checks::run(&desired, &blank(&desired), Vec::new(), true);
        problems
            .iter()
            .any(|it| it.is(Check::CgroupV1) && it.hosts == ["w1"])
    };
    assert_eq!([false, true].map(is_refused), [false, true]);
}

#[test]
fn a_kernel_without_kube_proxys_modules_is_refused() {
    let blockers = |mode: &str| {
        let mut world = World::new(&format!("{HOSTS}\ncluster.kube-proxy = '{mode}'"));
        world.hosts[2].facts.kernel.modules.remove("xt_comment");
        world.blockers()
    };
    assert_eq!(
        blockers("iptables"),
        ["w1: kernel: its kernel lacks xt_comment"]
    );
    assert_eq!(blockers("nftables"), [""; 0]);
}

#[test]
fn a_module_may_come_with_the_bundles_packages() {
    let mut world = World::new(HOSTS);
    for host in &mut world.hosts {
        host.facts.distribution = "rocky:10.1".into();
        host.facts.commands.extend(["dnf", "rpm"].map(String::from));
    }
    world.hosts[2].facts.kernel.modules.remove("xt_comment");
    let mut is_refused_with = |name: &str| {
        let set = json!({"distribution": "rocky:10", "platform": "linux/amd64", "format": "rpm", "names": [name], "from": [], "package": []});
        world.lock.packages = vec![serde_json::from_value(set).unwrap()];
        world
            .blockers()
            .iter()
            .any(|it| it.contains("lacks xt_comment"))
    };
    assert!(is_refused_with("socat") && !is_refused_with("kernel-modules-extra"));
}

#[test]
fn a_bundles_file_may_not_take_the_place_of_one_of_kbundles() {
    let blockers = |path: &str| {
        let mut world = World::new(HOSTS);
        let content = kbundle_bundles::Pinned::new("file:a".into(), kbundle_bundles::Blob::of(b""));
        world.lock.files = vec![kbundle_bundles::SiteFile {
            to: path.to_owned(),
            mode: kbundle_bundles::Mode(0o644),
            only: Default::default(),
            content,
        }];
        world.blockers().len()
    };
    assert_eq!(blockers("/etc/sysctl.d/50-site.conf"), 0);
    assert_eq!(blockers("/etc/sysctl.d/99-kbundle.conf"), 3);
    assert_eq!(blockers(kbundle_protocol::paths::ENCRYPTION_CONFIG), 2);
}

#[test]
fn a_flag_that_was_removed_by_hand_counts_unless_the_inventory_sets_it_anew() {
    use crate::diff::static_pods::AgainstInventory;
    let counts = |settings: &str| {
        let edit = kbundle_protocol::Edit {
            component: "kube-apiserver".to_owned(),
            removed_flags: vec!["enable-bootstrap-token-auth".to_owned()],
            ..Default::default()
        };
        let world = World::new(&format!("{HOSTS}\n{settings}"));
        let mut desired = world.desired();
        desired.settings.record.applied = Default::default();
        edit.unless_listed(&desired).is_some()
    };
    assert!(counts(""));
    assert!(!counts(
        "cluster.api-server.args.enable-bootstrap-token-auth = 'false'"
    ));
}
