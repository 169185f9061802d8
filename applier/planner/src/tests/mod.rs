//! Checks and plans for hosts that the lab cannot imitate, from made-up facts.

mod checks;
mod plans;
mod rendering;

use std::path::Path;

use kbundle_bundles::{Lock, Platform};
use kbundle_manifests::{Check, inventory::Inventory};
use kbundle_protocol::{
    Content, Directory, EtcdData, Facts, InterfaceAddress, Kernel, PartKind, Unfinished,
};
use serde_json::{Value, json};

use crate::{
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
        let problems = crate::checks::run(&desired, &blank(&desired), Vec::new(), true);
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
    let mut lock: Lock = toml::from_str(include_str!(
        "../../../../tests/fixtures/formats/lock-v1.lock"
    ))
    .unwrap();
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
