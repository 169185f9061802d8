//! What hosts and kubeadm are given.

use super::*;

#[test]
fn only_kubelets_that_verify_who_pulled_an_image_are_told_not_to() {
    let mut world = World::new(HOSTS);
    let is_told = |world: &World| {
        world
            .file(2, kbundle_protocol::paths::KUBELET_CONFIG)
            .unwrap()
            .contains("NeverVerify")
    };
    assert!(!is_told(&world));
    world.lock.kubernetes.minor = 35;
    assert!(is_told(&world));
}

#[test]
fn an_upgrade_drops_the_gates_that_kubeadm_no_longer_has() {
    let mut config = serde_json::json!({"featureGates": {"ControlPlaneKubeletLocalMode": true, "PublicKeysECDSA": true, "RootlessControlPlane": true}});
    let mut left = |minor| {
        crate::diff::change::drop_removed_gates(
            &mut config,
            crate::model::Minor::of(&semver::Version::new(1, minor, 0)),
        );
        (
            config["featureGates"].as_object().unwrap().len(),
            config["encryptionAlgorithm"].is_string(),
        )
    };
    assert_eq!(
        [left(35), left(36), left(37)],
        [(3, false), (2, false), (1, true)]
    );
}

#[test]
fn containerd_2_pulls_by_itself_for_another_snapshotter() {
    let pulls_itself = |merge: &str| {
        let mut world = World::new(&format!("{HOSTS}\n{merge}"));
        let containerd = world
            .lock
            .binaries
            .iter_mut()
            .find(|it| it.name == "containerd");
        containerd.unwrap().version = semver::Version::new(2, 3, 4);
        world
            .file(2, kbundle_protocol::paths::CONTAINERD_CONFIG)
            .unwrap()
            .contains("use_local_image_pull = true")
    };
    assert!(pulls_itself(
        "merge.containerd.plugins.'io.containerd.cri.v1.images'.snapshotter = 'zfs'"
    ));
    assert!(!pulls_itself(""));
}

#[test]
fn workers_with_ipvs_run_the_bundles_lvscare_and_others_the_keeper() {
    const POD: &str = "/etc/kubernetes/manifests/kbundle-lvscare.yaml";
    const UNIT: &str = "/etc/systemd/system/kbundle-vip.service";
    let mut world = World::new(HOSTS);
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(
        parse(&world.file(2, POD).unwrap()),
        parse(include_str!("../../../../tests/fixtures/lvscare-pod.json"))
    );
    assert!(world.file(2, UNIT).unwrap().contains("--run-once"));
    assert_eq!(world.file(0, UNIT), None);

    world.hosts[2].facts.kernel.ipvs = false;
    assert_eq!(world.file(2, POD), None);
    assert!(!world.file(2, UNIT).unwrap().contains("--run-once"));
}

#[test]
fn kube_proxy_is_told_to_spare_the_vip() {
    let world = World::new(&format!("{HOSTS}\ncluster.kube-proxy = 'ipvs'"));
    let desired = world.desired();
    let config = kubeadm::init(&desired, &desired.nodes[0]);
    let proxy: Value =
        serde_json::from_str(config.expose().rsplit("---\n").next().unwrap()).unwrap();
    assert_eq!(
        (&proxy["mode"], &proxy["ipvs"]["excludeCIDRs"]),
        (&json!("ipvs"), &json!(["10.103.97.2/32"]))
    );
}

#[test]
fn a_join_does_not_wait_for_cluster_info_to_be_signed() {
    let world = World::new(HOSTS);
    let desired = world.desired();
    let config = kubeadm::join(&desired, &desired.nodes[2], "token".to_owned().into(), None);
    assert!(
        config.expose().contains(kbundle_protocol::DISCOVERY_FILE)
            && !config.expose().contains("\"bootstrapToken\"")
    );
}

#[test]
fn another_runtime_is_named_with_its_cgroup_driver() {
    let world = World::new(&HOSTS.replace(
        "'worker'",
        "'worker', cri-socket = '/run/crio/crio.sock', cgroup-driver = 'cgroupfs'",
    ));
    let desired = world.desired();
    let worker = &desired.nodes[2];
    let config = kubeadm::join(&desired, worker, "token".to_owned().into(), None);
    assert!(config.expose().contains("unix:///run/crio/crio.sock"));
    assert_eq!(
        kubelet::config(&desired, worker)["cgroupDriver"],
        "cgroupfs"
    );
    assert!(blank(&desired)[2].part(PartKind::Containerd).is_none());
}

#[test]
fn a_hosts_containerd_is_found_where_its_command_line_puts_it() {
    let mut world = World::new(HOSTS);
    world.hosts[2].facts.other_containerd = Some(kbundle_protocol::OtherContainerd {
        file: ("/etc/containerd/config.toml".into(), String::new().into()),
        running: true,
        entangled: true,
        address: Some("/run/theirs.sock".into()),
        root: None,
        version: "containerd github.com/containerd/containerd v1.7.24 abc".into(),
        config: "version = 2\nroot = '/data'\n[grpc]\naddress = '/run/containerd/containerd.sock'"
            .to_owned()
            .into(),
    });
    let desired = world.desired();
    let runtime = &desired.nodes[2].runtime;
    assert_eq!(
        (runtime.socket.to_str(), runtime.root.to_str()),
        (Some("/run/theirs.sock"), Some("/data"))
    );

    let theirs = world.hosts[2].facts.other_containerd.as_mut().unwrap();
    theirs.address = None;
    theirs.config = "version = 4\n[grpc]\naddress = ''\n[plugins.'io.containerd.server.v1.grpc']\naddress = '/run/four.sock'".to_owned().into();
    assert_eq!(
        world.desired().nodes[2].runtime.socket,
        Path::new("/run/four.sock")
    );
}

#[test]
fn selinux_confines_a_new_hosts_pods_but_not_the_control_plane() {
    let mut world = World::new(HOSTS);
    let config = |world: &World, host| {
        world
            .file(host, kbundle_protocol::paths::CONTAINERD_CONFIG)
            .unwrap()
    };
    assert!(!config(&world, 2).contains("selinux"));
    world.hosts[2].facts.kernel.selinux_enforcing = true;
    assert!(
        world
            .blockers()
            .concat()
            .contains("no types for containers")
    );

    for host in &mut world.hosts {
        host.facts.kernel.selinux_knows_containers = true;
    }
    assert_eq!(world.blockers(), [""; 0]);
    assert!(config(&world, 2).contains("enable_selinux = true"));
    let patch = |host| world.file(host, "/etc/kbundle/patches/etcd-kbundle.json");
    assert!(patch(0).unwrap().contains("spc_t") && patch(2).is_none());
    let desired = world.desired();
    let input = [
        render::kubeadm::init(&desired, &desired.nodes[0]),
        render::kubeadm::join(&desired, &desired.nodes[1], String::new().into(), None),
    ];
    assert!(
        input
            .iter()
            .all(|it| it.expose().contains("/etc/kbundle/patches"))
    );

    // Or a backup would take the patch for an edit by hand.
    let written = render::selinux::files(&desired, &desired.nodes[0]);
    let host = &mut world.hosts[0];
    assert_eq!(render::selinux::patches_in_use(host), None);
    for file in written {
        let paths = &mut host.facts.receipt.paths;
        paths.insert(file.path, kbundle_protocol::Origin::Created);
    }
    assert_eq!(
        render::selinux::patches_in_use(host),
        Some("/etc/kbundle/patches")
    );
}

#[test]
fn a_member_keeps_its_resolver_file_only_while_that_serves() {
    use kbundle_protocol::{ResolverFile, paths::POD_RESOLVER};
    const OWN: &str = "/run/systemd/resolve/resolv.conf";
    let chosen = |state, join_state| {
        let mut world = World::new(HOSTS);
        world.hosts[2].facts.resolver.in_use = Some((OWN.into(), state));
        let mut desired = world.desired();
        desired.nodes[2].join_state = join_state;
        kubelet::config(&desired, &desired.nodes[2])["resolvConf"].clone()
    };
    assert_eq!(chosen(ResolverFile::Current, JoinState::Member), OWN);
    assert_eq!(
        chosen(ResolverFile::Missing, JoinState::Member),
        POD_RESOLVER
    );
    assert_eq!(
        chosen(ResolverFile::Current, JoinState::Fresh),
        POD_RESOLVER
    );
}

#[test]
fn only_a_kubelet_that_ignores_the_resolver_in_a_drop_in_gets_it_as_a_flag() {
    let mut world = World::new(HOSTS);
    let has_flag = [31, 32].map(|minor| {
        world.lock.kubernetes.minor = minor;
        let unit = world.file(2, kbundle_protocol::paths::KUBELET_UNIT);
        unit.unwrap().contains("--resolv-conf=")
    });
    assert_eq!(has_flag, [true, false]);
}

#[test]
fn the_ready_flannel_needs_no_default_route() {
    use kbundle_manifests::{
        Source,
        manifest::{Manifest, ready_values},
    };
    let text =
        "name = 'a'\nversion = '1'\nkubernetes.version = '1.34'\n[[addon]]\nready = 'flannel'";
    let manifest =
        Source::from_bytes("kbundle.toml".as_ref(), text.as_bytes()).and_then(Manifest::parse);
    let values = ready_values(&manifest.unwrap().addons[0].completed(None).values[0]).unwrap();
    let filled = kbundle_addons::ClusterFacts::sample().fill(values).unwrap();
    assert!(filled.contains("--iface-can-reach=10.96.0.0\""), "{filled}");
}
