//! Finds out where a node's pods could go.

use std::{
    cell::RefCell,
    collections::{BTreeMap, btree_map::Entry},
    rc::Rc,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::{
    core::v1::{PersistentVolume, Pod},
    policy::v1::PodDisruptionBudget,
};
use kbundle_planner::{
    diff::NodeDiff,
    kube::{
        NodePods, budgets,
        objects::{KubeNode, controller, has_ended, text},
        room::Room,
        scheduling::{self, are_siblings},
    },
};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    api::Api,
    path,
    requests::{nodes, pods_on},
};

/// What becomes of the pods that no other node can take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stranded {
    /// The node comes back, so they run on.
    Stay,
    Leave,
}

/// The nodes, volumes and budgets that decide whether pods can go, and where.
pub struct Placement {
    nodes: Vec<KubeNode>,
    volumes: Vec<Value>,
    budgets: Vec<Value>,
    /// By node. Each is read once, however many ask at the same time.
    rooms: BTreeMap<String, OnceCell<Room>>,
    /// By the UID of their controller, likewise.
    siblings: RefCell<BTreeMap<String, Rc<[Value]>>>,
}

/// How many nodes' pods are read at once.
const AT_ONCE: usize = 16;

impl Placement {
    pub async fn read(api: &Api<'_>) -> Result<Self> {
        let volumes = path::all::<PersistentVolume>();
        let budgets = path::all::<PodDisruptionBudget>();
        let (nodes, volumes, budgets) =
            futures_util::try_join!(nodes(api), api.list(&volumes), api.list(&budgets))?;
        Ok(Self {
            rooms: BTreeMap::from_iter(nodes.iter().map(|it| (it.name.clone(), OnceCell::new()))),
            nodes,
            volumes,
            budgets,
            siblings: RefCell::default(),
        })
    }

    /// Counts on those of these nodes that kbundle has cordoned, as they return before any other goes.
    pub fn expecting(mut self, names: &[&str]) -> Self {
        for node in self
            .nodes
            .iter_mut()
            .filter(|it| it.is_held() && names.contains(&&*it.name))
        {
            node.unschedulable = false;
            node.taints
                .retain(|taint| taint["key"] != "node.kubernetes.io/unschedulable");
        }
        self
    }

    /// Notes for each of these nodes what a drain would do.
    pub async fn plan_drains(&self, api: &Api<'_>, diffs: &mut [&mut NodeDiff<'_>]) -> Result<()> {
        for batch in diffs.chunks_mut(AT_ONCE) {
            try_join_all(batch.iter_mut().map(async |diff| {
                let pods = self.node_pods(api, diff.node.name.as_str(), Stranded::Stay);
                diff.node_pods = pods.await?.for_plan();
                anyhow::Ok(())
            }))
            .await?;
        }
        Ok(())
    }

    async fn room(&self, api: &Api<'_>, node: &KubeNode) -> Result<Room> {
        let read = async || anyhow::Ok(Room::of(node, &pods_on(api, &node.name).await?));
        self.rooms[&node.name].get_or_try_init(read).await.cloned()
    }

    /// Where the pods of this one's controller run.
    async fn neighbours(&self, api: &Api<'_>, pod: &Value) -> Result<Rc<[Value]>> {
        let Some(owner) =
            controller(pod).filter(|_| !pod["spec"]["affinity"]["podAntiAffinity"].is_null())
        else {
            return Ok(Rc::default());
        };
        let uid = text(&owner["uid"]);
        if let Some(known) = self.siblings.borrow().get(uid) {
            return Ok(known.clone());
        }
        let place = |it: &Value| json!({"metadata": {"ownerReferences": [owner]}, "spec": {"nodeName": it["spec"]["nodeName"]}});
        let places = Rc::from_iter(siblings(api, pod).await?.iter().map(place));
        self.siblings
            .borrow_mut()
            .insert(uid.to_owned(), places.clone());
        Ok(places)
    }

    pub async fn node_pods(
        &self,
        api: &Api<'_>,
        node: &str,
        stranded: Stranded,
    ) -> Result<NodePods> {
        let all = pods_on(api, node).await?;
        let is_movable = |pod: &Value| {
            let belongs_here = controller(pod)
                .is_some_and(|owner| owner["kind"] == "DaemonSet" || owner["kind"] == "Node");
            !belongs_here
                && !has_ended(pod)
                && !text(&pod["metadata"]["name"]).starts_with(kbundle_protocol::PROBE_PREFIX)
        };
        let others = || self.nodes.iter().filter(|other| other.name != node);
        let (mut leaving, mut staying) = (Vec::new(), Vec::new());
        let mut rooms = BTreeMap::new();
        let (movable, fixed): (Vec<_>, _) = all.into_iter().partition(is_movable);
        for pod in movable {
            let neighbours = self.neighbours(api, &pod).await?;
            let mut leaves = stranded == Stranded::Leave;
            for other in others()
                .filter(|other| scheduling::can_move(&pod, other, &neighbours, &self.volumes))
            {
                if leaves {
                    break;
                }
                let room = match rooms.entry(&other.name) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(self.room(api, other).await?),
                };
                leaves = room.fits(&pod);
                if leaves {
                    room.take(&pod);
                }
            }
            match leaves {
                true => leaving.push(pod),
                false => staying.push(pod),
            }
        }
        let have_nowhere_to_go = !others()
            .any(|other| scheduling::can_move(&Value::Null, other, &[], &[]))
            && leaving.iter().all(|pod| {
                pod["metadata"]["namespace"] == "kube-system" || controller(pod).is_none()
            });
        let forbid = |pod| budgets::forbid(&self.budgets, pod);
        Ok(NodePods {
            pinned: leaving.iter().filter_map(forbid).collect(),
            leaving,
            staying,
            have_nowhere_to_go,
            fixed,
        })
    }

    /// The claimed volumes whose data lies on `node`, and on none of the nodes that stay.
    pub fn local_volumes(
        &self,
        node: &KubeNode,
        node_pods: &NodePods,
        stays: impl Fn(&KubeNode) -> bool,
    ) -> Vec<String> {
        let is_local = |volume: &&Value| match volume["spec"]["nodeAffinity"]["required"] {
            Value::Null => {
                scheduling::is_unplaced_directory(volume)
                    && node_pods.all().any(|pod| scheduling::claims(pod, volume))
            }
            _ => {
                scheduling::can_mount(node, volume)
                    && !self
                        .nodes
                        .iter()
                        .any(|other| stays(other) && scheduling::can_mount(other, volume))
            }
        };
        let describe = |volume: &Value| {
            let claim = &volume["spec"]["claimRef"];
            let (namespace, name) = (claim["namespace"].as_str()?, claim["name"].as_str()?);
            Some(format!(
                "the volume {} of the claim {namespace}/{name}",
                text(&volume["metadata"]["name"])
            ))
        };
        self.volumes
            .iter()
            .filter(|volume| volume["status"]["phase"] != "Released")
            .filter(is_local)
            .filter_map(describe)
            .collect()
    }
}

/// The pods of its controller, itself among them.
pub async fn siblings(api: &Api<'_>, pod: &Value) -> Result<Vec<Value>> {
    let metadata = &pod["metadata"];
    let mut path = path::within::<Pod>(text(&metadata["namespace"]));
    if let Some(hash) = metadata["labels"]["pod-template-hash"].as_str() {
        path = path.labels(&format!("pod-template-hash={hash}"));
    }
    api.list_where(&path, |other| are_siblings(pod, other))
        .await
}
