//! Checks and plans for hosts that the lab cannot imitate, from made-up facts.

use std::path::Path;

use kbundle_bundles::{Lock, Platform};
use kbundle_manifests::{Check, inventory::Inventory};
use kbundle_protocol::{
    Content, Directory, EtcdData, Facts, InterfaceAddress, Kernel, PartKind, Unfinished,
};
use serde_json::{Value, json};

use crate::{
    checks,
    diff::NodeDiff,
    kube::Record,
    model::{DesiredState, JoinState, Note, ObservedHost, facts_request},
    plan::{
        Work,
        apply::{self, Action, ClusterAction, Task},
    },
    render::{self, kubeadm, kubelet, labels_and_taints::Owned},
};

pub const HOSTS: &str = "host = [{ name = 'cp[1-2]', address = '10.0.0.[11-12]', role = 'master' }, { name = 'w1', address = '10.0.0.21', role = 'worker' }]";

pub struct World {
    lock: Lock,
    inventory: Inventory,
    pub hosts: Vec<ObservedHost>,
}

impl World {
    pub fn new(inventory: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, inventory).unwrap();
        let inventory = Inventory::read(file.path()).unwrap();
        let observe = |(id, host): (usize, &kbundle_manifests::inventory::Host)| {
            let ip = &host.address.as_ref().unwrap().host;
            let asked = facts_request::facts_request(host, &inventory);
            let facts = Facts {
                machine_id: ip.clone(),
                cpus: 2,
                memory_bytes: 4 << 30,
                systemd: true,
                addresses: vec![InterfaceAddress {
                    interface: "eth0".into(),
                    address: format!("{ip}/24").parse().unwrap(),
                }],
                directories: asked.directories.into_iter().map(roomy).collect(),
                commands: asked.commands.into_iter().collect(),
                kernel: Kernel {
                    cgroup_controllers: ["cpu", "cpuset", "memory", "pids"]
                        .map(String::from)
                        .into(),
                    modules: asked.modules.into_iter().collect(),
                    ipvs: true,
                    ..Kernel::default()
                },
                ..Facts::default()
            };
            ObservedHost {
                id: crate::model::HostId(id),
                config: host.clone(),
                selected: true,
                platform: Platform::Amd64,
                arrival: ip.parse().ok(),
                facts,
                clock: (0.0, 0.1),
            }
        };
        Self {
            lock: lock(),
            hosts: inventory.hosts.iter().enumerate().map(observe).collect(),
            inventory,
        }
    }

    fn desired(&self) -> DesiredState<'_> {
        DesiredState::new(
            &self.lock,
            &self.inventory,
            None,
            &self.hosts,
            None,
            crate::model::Intent::Apply,
        )
    }

    pub fn blockers(&self) -> Vec<String> {
        let desired = self.desired();
        let problems = checks::run(&desired, &blank(&desired), Vec::new(), true);
        problems
            .iter()
            .map(|problem| {
                format!(
                    "{}: {}: {}",
                    problem.hosts.join(" "),
                    problem.name,
                    problem.cause
                )
            })
            .collect()
    }

    /// The text of a file that the host at `index` is given.
    fn file(&self, index: usize, path: &str) -> Option<String> {
        let desired = self.desired();
        let mut files = render::parts(&desired, &desired.nodes[index])
            .into_iter()
            .flat_map(|part| part.files);
        match files.find(|file| file.path == Path::new(path))?.content {
            Content::Text { text, .. } => Some(text.expose().to_owned()),
            _ => None,
        }
    }
}

/// For the steps that these tests look for.
fn name(task: &Task) -> &'static str {
    match task {
        Task::OnHost(_, Action::Install) => "install",
        Task::OnHost(_, Action::Import) => "import",
        Task::OnHost(_, Action::Init) => "init",
        Task::OnHost(_, Action::JoinWorker) => "join-worker",
        Task::OnCluster(ClusterAction::IssueToken) => "issue-token",
        _ => "another",
    }
}

fn roomy(path: std::path::PathBuf) -> Directory {
    Directory {
        path,
        free_bytes: 1 << 40,
        total_bytes: 1 << 40,
        root_only: true,
        ..Directory::default()
    }
}

fn blank<'a>(desired: &'a DesiredState<'a>) -> Vec<NodeDiff<'a>> {
    desired
        .nodes
        .iter()
        .map(|node| NodeDiff::wanted(desired, node))
        .collect()
}

fn lock() -> Lock {
    let mut lock: Lock =
        toml::from_str(include_str!("../../../tests/fixtures/formats/lock-v1.lock")).unwrap();
    lock.platforms = [Platform::Amd64].into();
    let mut lvscare = lock
        .images
        .iter()
        .find(|image| image.platform == Platform::Amd64)
        .unwrap()
        .clone();
    lvscare.repository = "ghcr.io/labring/lvscare".into();
    lvscare.tag = Some("v5.0.1".into());
    lvscare.purpose = kbundle_bundles::Purpose::Lvscare;
    lvscare.only = Default::default();
    lock.images.insert(0, lvscare);
    lock
}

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
        let problems = checks::run(&desired, &blank(&desired), Vec::new(), true);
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
        let problems = checks::run(&desired, &blank(&desired), Vec::new(), true);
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
        let problems = checks::run(&desired, &blank(&desired), Vec::new(), true);
        problems
            .iter()
            .any(|it| it.is(Check::CgroupV1) && it.hosts == ["w1"])
    };
    assert_eq!([false, true].map(is_refused), [false, true]);
}

/// The lab's test of the static pod runs that fixture.
#[test]
fn workers_with_ipvs_run_the_bundles_lvscare_and_others_the_keeper() {
    const POD: &str = "/etc/kubernetes/manifests/kbundle-lvscare.yaml";
    const UNIT: &str = "/etc/systemd/system/kbundle-vip.service";
    let mut world = World::new(HOSTS);
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(
        parse(&world.file(2, POD).unwrap()),
        parse(include_str!("../../../tests/fixtures/lvscare-pod.json"))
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
fn workers_wait_for_the_first_control_plane_and_no_other() {
    let world = World::new(HOSTS);
    let desired = world.desired();
    let hosts = blank(&desired);
    let steps =
        apply::apply(&desired, &hosts).summaries(|_, step| (name(&step.task), String::new()));
    let mut waited_for = vec![
        steps
            .iter()
            .position(|step| step.name == "join-worker")
            .unwrap(),
    ];
    let mut names = std::collections::BTreeSet::new();
    while let Some(id) = waited_for.pop() {
        waited_for.extend(steps[id].needs.iter().chain(&steps[id].after));
        names.insert((steps[id].host.as_deref(), steps[id].name));
    }
    assert!(names.contains(&(Some("cp1"), "init")) && names.contains(&(None, "issue-token")));
    assert!(!names.iter().any(|(host, _)| *host == Some("cp2")));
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
fn what_the_first_release_left_in_a_cluster_is_read_whole() {
    fn assert_read<T: serde::Serialize + serde::de::DeserializeOwned>(name: &str) {
        let root = env!("CARGO_MANIFEST_DIR");
        let path = format!("{root}/../../tests/fixtures/formats/cluster-v1/{name}");
        let text = std::fs::read_to_string(path).unwrap();
        let stored: serde_json::Value = serde_json::from_str(&text).unwrap();
        let read: kbundle_protocol::Versioned<T> = serde_json::from_str(&text).unwrap();
        let read = serde_json::json!(read.content);
        for (key, value) in stored["content"].as_object().unwrap() {
            assert_eq!(read[key], *value, "{name}: {key}");
        }
    }
    assert_read::<Record>("record.json");
    assert_read::<Note>("addon.json");
    assert_read::<Owned>("owned.json");
}

#[test]
fn the_init_node_installs_first_unless_the_bundle_is_large() {
    let waits = |world: &World| {
        let desired = world.desired();
        let mut hosts = blank(&desired);
        for diff in &mut hosts {
            diff.findings.missing_images = vec!["pause".to_owned()];
        }
        let plan = apply::apply(&desired, &hosts);
        let label = |id: usize| {
            let task = &plan.steps[id].task;
            format!("{} {}", task.host().unwrap_or_default(), name(task))
        };
        let installs = (0..plan.steps.len()).filter(|&id| label(id).ends_with(" install"));
        let pairs = installs.flat_map(|id| plan.steps[id].after.iter().map(move |&it| (id, it)));
        Vec::from_iter(pairs.map(|(id, other)| format!("{} after {}", label(id), label(other))))
    };
    let mut world = World::new(HOSTS);
    assert_eq!(
        waits(&world),
        [
            "cp2 install after cp1 import",
            "w1 install after cp1 import"
        ]
    );
    world.lock.binaries[0].files[0].size = 2_000_000_000;
    assert!(waits(&world).is_empty());
}

#[test]
fn a_new_host_gets_rules_for_its_guards_by_consent_unless_it_waives_them() {
    let mut world = World::new(HOSTS);
    world.hosts[2].facts.active_units = [render::guards::FIREWALLD, render::guards::FAPOLICYD]
        .map(String::from)
        .into();
    let asked = |world: &World| {
        let desired = world.desired();
        let mut hosts = blank(&desired);
        for diff in &mut hosts {
            let kinds = render::parts(&desired, diff.node)
                .into_iter()
                .map(|it| it.kind);
            diff.findings.drift = kinds.map(|kind| (kind, Default::default())).collect();
        }
        let steps = apply::apply(&desired, &hosts).steps;
        steps
            .iter()
            .filter(|it| it.disruptive)
            .flat_map(|it| it.details.clone())
            .collect::<String>()
    };
    assert_eq!(world.blockers(), [""; 0]);
    assert!(asked(&world).contains("open 10250/tcp") && asked(&world).contains("/opt/kbundle"));
    let policy = world
        .file(2, kbundle_protocol::paths::FIREWALLD_POLICIES[1])
        .unwrap();
    assert!(policy.contains(r#"<destination address="10.244.0.0/16"/>"#));
    world.hosts[2].config.skip_checks = [Check::Firewalld, Check::Fapolicyd].into();
    assert_eq!(asked(&world), "");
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
