//! Clusters of up to a thousand hosts, and what a command costs on them.

use std::{
    net::{IpAddr, Ipv4Addr},
    ops::Range,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{Command, File, Outcome, Release, Simulation};

const CONTROL_PLANES: usize = 3;

#[derive(Debug, Clone, Copy)]
pub struct Size {
    pub hosts: usize,
    pub pods_per_worker: usize,
    /// Besides those of Kubernetes.
    pub images: usize,
}

/// The calls to agents.
#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    pub calls: usize,
    pub bytes: usize,
    /// The real time that the simulator took to answer them.
    pub answering: Duration,
}

impl Traffic {
    pub(crate) fn count(&mut self, bytes: usize, answering: Duration) {
        self.calls += 1;
        self.bytes += bytes;
        self.answering += answering;
    }
}

/// A workload that the API lists and that nothing changes, made up as it is asked for.
#[derive(Clone, Default)]
pub(crate) struct Fleet {
    workers: usize,
    pods_per_worker: usize,
    /// Hosts take on the files that they are asked about.
    pub is_growing: bool,
}

pub(crate) fn address(place: u32) -> IpAddr {
    Ipv4Addr::from_bits(10 << 24 | place).into()
}

impl Fleet {
    /// The numbers of the pods on one node, or on all.
    pub fn pods(&self, node: Option<&str>) -> Range<usize> {
        let Some(node) = node else {
            return 0..self.workers * self.pods_per_worker;
        };
        match node
            .strip_prefix('w')
            .and_then(|it| it.parse::<usize>().ok())
        {
            Some(worker) if worker < self.workers => {
                worker * self.pods_per_worker..(worker + 1) * self.pods_per_worker
            }
            _ => 0..0,
        }
    }

    /// About 4 kB, as a real one has.
    pub fn pod(&self, number: usize) -> Value {
        let owner = format!("app{}", number % 1000);
        let fields = Value::from_iter((0..90).map(|it| (format!("f:field{it}"), json!({".": {}}))));
        let variables = Vec::from_iter((0..20).map(
            |it| json!({"name": format!("SETTING_{it}"), "value": "some text of the usual length"}),
        ));
        json!({
            "metadata": {
                "name": format!("{owner}-{number}"), "namespace": "site", "uid": format!("pod{number}"), "labels": {"app": owner},
                "ownerReferences": [{"kind": "ReplicaSet", "name": owner, "uid": owner, "controller": true}],
                "managedFields": [{"manager": "kubelet", "fieldsV1": fields}],
            },
            "spec": {
                "nodeName": format!("w{}", number / self.pods_per_worker),
                "containers": [{"name": "main", "image": "example.com/app:1", "env": variables, "resources": {"requests": {"cpu": "100m"}}}],
            },
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }
}

impl Simulation {
    /// So many blank hosts.
    pub fn blank_fleet(Size { hosts, images, .. }: Size) -> Self {
        let names = (0..hosts).map(|place| match place.checked_sub(CONTROL_PLANES) {
            None => &*format!("cp{place}").leak(),
            Some(worker) => format!("w{worker}").leak(),
        });
        let mut simulation = Self::of(&Vec::from_iter(names));
        simulation.settings = "cluster.pod-cidr = '10.244.0.0/14'".to_owned();
        simulation.bundles = Some(Release::ALL.map(|it| it.with_images(images)));
        simulation
    }

    /// A working cluster whose workers run pods. One worker is installed, and the others are copies of it.
    pub fn fleet(size: Size) -> Self {
        let mut simulation = Self::blank_fleet(size);
        let copies = simulation.listed.split_off(CONTROL_PLANES + 1);
        simulation.run(Command::Apply(Release::First)).success();
        simulation.listed.extend(copies);
        let world = &mut simulation.world;
        let model = world.hosts[CONTROL_PLANES].clone();
        for host in &mut world.hosts[CONTROL_PLANES + 1..] {
            let (name, ip) = (host.name.clone(), host.ip);
            *host = model.clone();
            for file in host.files.values_mut() {
                if let File::Text(text) = file {
                    *text = text.replace(&model.ip.to_string(), &ip.to_string());
                }
            }
            host.receipt
                .membership
                .as_mut()
                .unwrap()
                .node
                .clone_from(&name);
            (host.name, host.ip, host.bound_ip, host.has_registered) = (name, ip, ip, false);
        }
        world.is_settled = false;
        world.settle();
        let store = &mut world.clusters[0].store;
        let pattern = store.get("nodes", "", &model.name).unwrap()["metadata"].clone();
        for host in &world.hosts[CONTROL_PLANES + 1..] {
            let mut metadata =
                json!({"labels": pattern["labels"], "annotations": pattern["annotations"]});
            metadata["labels"]["kubernetes.io/hostname"] = json!(host.name);
            metadata["annotations"][kbundle_protocol::ADDRESSES] = json!(host.ip);
            store.put("nodes", "", &host.name, json!({"metadata": metadata}));
        }
        world.is_settled = false;
        world.fleet.is_growing = true;
        simulation.execute(Command::Apply(Release::First), None, true);
        simulation.world.fleet = Fleet {
            workers: size.hosts - CONTROL_PLANES,
            pods_per_worker: size.pods_per_worker,
            is_growing: false,
        };
        simulation.world.is_settled = false;
        simulation.world.settle();
        simulation
    }

    /// `status`, or another command's dry run, without the checks of [`Self::run`].
    pub fn metered(&mut self, command: Command) -> (Outcome, Traffic) {
        self.world.traffic = Traffic::default();
        let outcome = self.execute(command, None, command != Command::Status);
        (outcome, self.world.traffic)
    }
}
